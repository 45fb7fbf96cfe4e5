"""Padding samples into a batch, for your own training loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from m4.errors import UsageError


def padded_length(longest: int, pad_to_length: int | None, pad_to_multiple_of: int | None) -> int:
    if pad_to_length is not None:
        return pad_to_length
    return -(-longest // pad_to_multiple_of) * pad_to_multiple_of if pad_to_multiple_of else longest


def padded_collate(
    batch: Sequence[Mapping[str, Any]],
    padding_idx: int = 0,
    ignore_idx: int = -100,
    pad_to_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    truncate: bool = False,
    padding_side: str = "right",
) -> dict[str, Tensor]:
    """Samples of `tokens` and `labels` as two tensors of one shape, padded with `padding_idx` and `ignore_idx`.

    They are as long as the longest sample, rounded up to `pad_to_multiple_of`, or exactly `pad_to_length`.
    A sample longer than that is an error, unless `truncate` lets its end be cut off.
    """
    if padding_side not in ("right", "left"):
        raise UsageError(f"padding_side must be 'right' or 'left', not {padding_side!r}.")
    for name, value in (("pad_to_length", pad_to_length), ("pad_to_multiple_of", pad_to_multiple_of)):
        if value is not None and value < 1:
            raise UsageError(f"{name} must be positive, not {value}.")
    if pad_to_length and pad_to_multiple_of and pad_to_length % pad_to_multiple_of:
        raise UsageError(f"pad_to_length={pad_to_length} is not a multiple of pad_to_multiple_of={pad_to_multiple_of}.")
    if not batch:
        raise UsageError("The batch is empty.")
    fill = {"tokens": padding_idx, "labels": ignore_idx}
    lengths = [max(len(sample[key]) for key in fill) for sample in batch]
    width = padded_length(max(lengths), pad_to_length, pad_to_multiple_of)
    if max(lengths) > width and not truncate:
        raise UsageError(
            f"Sample {lengths.index(max(lengths))} has {max(lengths)} tokens, more than pad_to_length={width}. "
            "Raise it, or pass truncate=True."
        )
    padded = {key: torch.full((len(batch), width), value, dtype=torch.long) for key, value in fill.items()}
    for row, (sample, length) in enumerate(zip(batch, lengths, strict=True)):
        start = max(0, width - length) if padding_side == "left" else 0
        for key in fill:
            values = torch.as_tensor(sample[key][:width], dtype=torch.long)
            padded[key][row, start : start + len(values)] = values
    return padded
