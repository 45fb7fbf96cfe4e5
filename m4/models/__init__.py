"""The composed model and its parts."""
