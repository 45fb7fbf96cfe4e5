"""Runs: their config, step loop, engines and checkpoints."""
