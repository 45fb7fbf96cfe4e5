"""A run's settings, and the file that holds them. Nothing here imports torch."""
