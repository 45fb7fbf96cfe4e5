"""The import path of the original m4."""

from m4.models.vision import vision_model_name_to_model

__all__ = ["vision_model_name_to_model"]
