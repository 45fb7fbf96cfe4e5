"""What a user chooses about a run, and the file that holds it."""
