"""A batch's pictures on their way to the device: as bytes, each at its own size."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass
class PictureBytes:
    # All pictures end to end, each by channel, row and column.
    values: Tensor
    # The height and width of each.
    grids: tuple[tuple[int, int], ...]
    # A hash of each, for those who ask.
    digests: tuple[str, ...] = ()

    @classmethod
    def of(cls, pictures: list[np.ndarray], *, hashed: bool = False) -> Self:
        """From arrays of (3, height, width) bytes."""
        flat = [picture.reshape(-1) for picture in pictures]
        digests = tuple(hashlib.sha1(values.tobytes()).hexdigest() for values in flat) if hashed else ()
        grids = tuple((picture.shape[1], picture.shape[2]) for picture in pictures)
        return cls(torch.from_numpy(np.concatenate(flat)), grids, digests)

    def stacked(self) -> Tensor:
        """(pictures, 3, height, width), for an encoder that takes one size."""
        (grid,) = set(self.grids)
        return self.values.view(len(self.grids), 3, *grid)
