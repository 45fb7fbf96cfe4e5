"""Where documents and pictures lie in a batch. All tensors here are (rows, length)."""

from typing import Any

import torch
from torch import Tensor

from m4.errors import UsageError

NO_PICTURE = -1


def positions_from_mask(attention_mask: Tensor) -> Tensor:
    return (attention_mask.long().cumsum(-1) - 1).masked_fill(attention_mask == 0, 0)


def document_starts(ids: Tensor, position_ids: Tensor | None, real: Tensor) -> Tensor:
    """Tokens that do not continue the one before: a row's first, the first after padding, a position's restart."""
    starts = torch.ones_like(ids, dtype=torch.bool)
    starts[:, 1:] = ~real[:, :-1]
    if position_ids is not None:
        starts[:, 1:] |= position_ids.diff() != 1
    return starts


def is_packed(position_ids: Tensor, real: Tensor) -> bool:
    """Whether some row holds more than one document."""
    highest_before = position_ids.expand_as(real).masked_fill(~real, -1).cummax(-1).values[:, :-1]
    return bool((real[:, 1:] & (position_ids[:, 1:] <= highest_before)).any())


def check_picture_count(is_image: Tensor, pictures: int, tokens_per_picture: int) -> None:
    found = int(is_image.sum())
    if found != pictures * tokens_per_picture:
        raise UsageError(
            f"The input has {found} <image> tokens for {pictures} pictures of {tokens_per_picture} tokens each. "
            "Make it with this model's VLOOMProcessor, pass its pixel_values, and do not truncate it."
        )


def without_padding_pictures(pixel_values: Tensor, is_image: Tensor, tokens_per_picture: int) -> Tensor:
    """transformers' processors give (rows, pictures, 3, size, size), with blank pictures to fill each row."""
    counts = is_image.sum(1, keepdim=True) // tokens_per_picture
    return pixel_values[torch.arange(pixel_values.shape[1], device=counts.device) < counts]


def drop_implied_masks(inputs: dict[str, Any]) -> None:
    """Those processors also give masks that follow from the token ids, as long as no picture is partly padding."""
    inputs.pop("image_attention_mask", None)
    mask = inputs.pop("pixel_attention_mask", None)
    if mask is not None and (mask.flatten(2).any(-1) != mask.flatten(2).all(-1)).any():
        raise UsageError("Pictures that are partly padding are not supported. Make the inputs with VLOOMProcessor.")


def inline_slots(is_image: Tensor) -> Tensor:
    """For each `<image>` token, which of all the batch's picture vectors takes its place."""
    return (is_image.flatten().cumsum(0).view_as(is_image) - 1).masked_fill(~is_image, NO_PICTURE)


def latest_picture(is_image: Tensor, forgets: Tensor, earlier: Tensor | None = None, offset: int = 0) -> Tensor:
    """For each token, the picture it sees: the latest one, unless a token that `forgets` has come since.

    `earlier` is what each row saw before these tokens, and `offset` the number of pictures that came with it.
    """
    numbers = (inline_slots(is_image) + offset).masked_fill(~is_image, NO_PICTURE)
    columns = torch.arange(is_image.shape[1], device=is_image.device)
    last_change = torch.where(is_image | forgets, columns, -1).cummax(-1).values
    seen = numbers.gather(1, last_change.clamp(min=0))
    return torch.where(last_change >= 0, seen, NO_PICTURE if earlier is None else earlier[:, None])
