"""Taking image inputs in the forms that transformers' processors give them."""

from typing import Any

import torch
from torch import Tensor

from m4.errors import UsageError


def without_padding_images(pixel_values: Tensor, is_image: Tensor, tokens_per_image: int) -> Tensor:
    """They give (rows, images, 3, size, size), with blank images to fill each row."""
    counts = is_image.sum(1, keepdim=True).to(pixel_values.device) // tokens_per_image
    return pixel_values[torch.arange(pixel_values.shape[1], device=counts.device) < counts]


def pop_grids(inputs: dict[str, Any]) -> list[list[int]] | None:
    """Trainers know the patches of native images as `image_grid_thw`. Our `image_grids` have no time axis."""
    grids = inputs.pop("image_grid_thw", None)
    return None if grids is None else torch.as_tensor(grids)[:, 1:].tolist()


def drop_implied_masks(inputs: dict[str, Any]) -> None:
    """Their masks follow from the token ids, as long as no image is partly padding."""
    inputs.pop("image_attention_mask", None)
    mask = inputs.pop("pixel_attention_mask", None)
    if mask is not None and (mask.flatten(2).any(-1) != mask.flatten(2).all(-1)).any():
        raise UsageError("Images that are partly padding are not supported. Make the inputs with VLOOMProcessor.")
