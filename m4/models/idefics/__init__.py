"""The door to and from transformers' Idefics, Idefics3 and SmolVLM: maps of their configs and keys onto ours."""
