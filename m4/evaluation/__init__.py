"""Scoring a model on held-out data, each score beside its blind twin."""
