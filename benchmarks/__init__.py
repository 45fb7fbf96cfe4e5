"""This package beside transformers, on the same work. Run it with `make bench`."""
