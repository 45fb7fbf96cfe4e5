"""From an encoder's features to the vectors that the language model takes."""
