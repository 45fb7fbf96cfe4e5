"""From a source's path to its raw records."""
