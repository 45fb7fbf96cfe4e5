"""Models that are composed from a language model and a vision encoder."""
