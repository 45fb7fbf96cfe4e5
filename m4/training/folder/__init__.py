"""A run's folder: what is written there, who may write it, and how it is shared."""
