"""Everything that happens around the step loop."""
