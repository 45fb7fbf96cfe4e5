"""The `vloom` command: parsing and printing only."""
