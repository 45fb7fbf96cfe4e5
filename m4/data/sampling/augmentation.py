"""A user's changes to training images, which are the same whenever and wherever a record is read."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from PIL import Image

from m4.code import Code, blamed
from m4.data.document import Document, Picture, Video
from m4.data.sampling.order import Address
from m4.errors import UsageError

KEY = "data.augment"


@dataclass(frozen=True)
class Augmentation:
    function: Callable[[Image.Image, np.random.Generator], Image.Image]
    seed: int
    max_pixels: int

    @classmethod
    def tried(cls, code: Code, seed: int, max_pixels: int) -> "Augmentation":
        """The named function, after one call on a plain image."""
        augmentation = cls(code.load(KEY), seed, max_pixels)
        with blamed(KEY, f"{code.own_name}(image, generator) failed"):
            result = augmentation._changed(Picture(Image.linear_gradient("L").resize((640, 480))), (0,))
        if not isinstance(result, Image.Image):
            raise UsageError(f"{KEY}: {code.own_name} must return a PIL image, not {type(result).__name__}.")
        return augmentation

    def __call__(self, document: Document, source: int, address: Address) -> Document:
        record = source, address.epoch, address.shard, address.record
        parts = (
            self._applied(part, (*record, index)) if isinstance(part, Picture) else part
            for index, part in enumerate(document.parts)
        )
        return replace(document, parts=tuple(parts))

    def _applied(self, image: Picture, place: tuple[int, ...]) -> Picture:
        """All of a clip's frames are changed with one seed."""
        if isinstance(image, Video):
            return replace(image, change=lambda frame: self._changed(Picture(frame), place))
        return Picture(partial(self._changed, image, place))

    def _changed(self, image: Picture, place: tuple[int, ...]) -> Image.Image:
        seeds = np.random.SeedSequence(self.seed, spawn_key=place)
        # A copy, since an image in memory would keep whatever is drawn on it.
        pixels = image.load(self.max_pixels).copy()
        with _global_generators_seeded(int(seeds.generate_state(1)[0])):
            return self.function(pixels, np.random.default_rng(seeds))


@contextmanager
def _global_generators_seeded(seed: int) -> Iterator[None]:
    """For libraries such as torchvision, which take no generator."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
