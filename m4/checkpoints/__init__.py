"""The stored form of a run: its checkpoints and its frozen weights."""
