"""Composed models of a user's own class."""
