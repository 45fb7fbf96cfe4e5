"""Loading a model for use, and asking it about documents."""
