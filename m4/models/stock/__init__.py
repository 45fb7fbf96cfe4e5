"""transformers' own vision-language models, run as they are."""
