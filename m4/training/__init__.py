"""Runs: their start, their step loop and their folder."""
