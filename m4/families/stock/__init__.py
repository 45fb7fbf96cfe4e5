"""transformers' own vision-language models."""
