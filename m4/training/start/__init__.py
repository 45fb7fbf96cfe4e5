"""What a launch does before its first step."""
