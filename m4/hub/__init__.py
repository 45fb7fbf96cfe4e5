"""Moving folders to and from the Hugging Face Hub. Nothing here knows of models."""
