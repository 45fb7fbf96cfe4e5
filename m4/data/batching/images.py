"""A batch's pictures on their way to the device: as bytes, each at its own size."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from m4.models.image_inputs import STILL
from m4.processing.pixels import ImageProcessor


@dataclass
class PictureBytes:
    # All pictures end to end, each by channel, row and column.
    values: Tensor
    # The height and width of each.
    grids: tuple[tuple[int, int], ...]
    # A hash of each, for those who ask.
    digests: tuple[str, ...] = ()
    # Where some are frames, and the model is told so beside the text.
    times: tuple[float, ...] = ()

    @classmethod
    def of(cls, pictures: list[np.ndarray], times: Sequence[float] = (), *, hashed: bool = False) -> Self:
        """From arrays of (3, height, width) bytes."""
        flat = [picture.reshape(-1) for picture in pictures]
        digests = tuple(map(_digest, pictures)) if hashed else ()
        grids = tuple((picture.shape[1], picture.shape[2]) for picture in pictures)
        return cls(torch.from_numpy(np.concatenate(flat)), grids, digests, tuple(times) if set(times) - {STILL} else ())

    def stacked(self) -> Tensor:
        """(pictures, 3, height, width), for an encoder that takes one size."""
        (grid,) = set(self.grids)
        return self.values.view(len(self.grids), 3, *grid)

    def each(self) -> list[Tensor]:
        flat = self.values.split([3 * height * width for height, width in self.grids])
        return [values.view(3, *grid) for values, grid in zip(flat, self.grids, strict=True)]

    def shapes(self, images: ImageProcessor) -> dict[str, Any]:
        """What the model needs beside their pixels or their features."""
        patch, timed = images.settings.patch, {"frame_times": self.times} if self.times else {}
        grids = [(height // patch, width // patch) for height, width in self.grids]
        return {"image_grids": grids} | timed if images.is_native else timed

    def inputs(self, images: ImageProcessor) -> dict[str, Any]:
        """The model's arguments."""
        pixels = images.inputs(self.each())["pixel_values"] if images.is_native else images.normalize(self.stacked())
        return {"pixel_values": pixels} | self.shapes(images)


def _digest(picture: np.ndarray) -> str:
    """A plain picture has the same bytes whichever way round it lies."""
    shape = b"" if picture.shape[1] == picture.shape[2] else repr(picture.shape).encode()
    return hashlib.sha1(picture.tobytes() + shape).hexdigest()
