"""The callbacks that a run has by itself, and those that a user names."""
