"""Which record comes when."""
