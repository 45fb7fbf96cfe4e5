"""How pictures reach the language model."""
