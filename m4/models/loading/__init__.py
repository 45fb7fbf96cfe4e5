"""From names and files to a config and weights."""
