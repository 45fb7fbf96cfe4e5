"""From a picture to the pixels that an encoder wants, as its own library would make them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, crop, pil_to_tensor, resize
from transformers import BatchFeature

from m4.compat.torchvision import resize_tensor
from m4.distributed.devices import send
from m4.models.vision.backend import ImageSettings
from m4.processing import tiles
from m4.processing.images import ImageInput, load_image

THINNEST = 16


class ImageProcessor:
    def __init__(self, settings: ImageSettings) -> None:
        self.settings = settings

    def __call__(self, images: ImageInput | Sequence[ImageInput], return_tensors: Any = "pt") -> BatchFeature:
        listed: Any = images if isinstance(images, list | tuple) else [images]
        pixels = torch.cat([self.fit(load_image(image)) for image in listed])
        return BatchFeature({"pixel_values": self.normalize(pixels)}, tensor_type=return_tensors)

    @property
    def smallest_edge(self) -> int | None:
        """Below this a picture would have to be enlarged. None for tiles, whose number follows from the true size."""
        return None if self.settings.resize == "tiles" else math.ceil(self.settings.size / self.settings.crop_fraction)

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of tiles for a picture of this width and height; (0, 0) if it stays whole."""
        return tiles.grid(size, self.settings) if self.settings.resize == "tiles" else (0, 0)

    def fit(self, image: Image.Image) -> Tensor:
        """An RGB picture as (views, 3, size, size) bytes: any tiles, then the whole."""
        size = self.settings.size
        if self.settings.resize != "tiles":
            return self._square(image)[None]
        rows, columns = self.grid(image.size)
        scaled = self._resized(image, *tiles.scaled(image.size, self.settings))
        if not rows:
            return self._resized(scaled, size, size)[None]
        stretched = self._resized(scaled, columns * size, rows * size)
        pieces = stretched.unfold(1, size, size).unfold(2, size, size).flatten(1, 2).transpose(0, 1)
        return torch.cat([pieces, self._resized(stretched, size, size)[None]])

    def _square(self, image: Image.Image) -> Tensor:
        size, mode = self.settings.size, self.settings.resize
        edge = int(size / self.settings.crop_fraction + 1e-6)
        if mode == "shortest" and max(image.size) > THINNEST * min(image.size):
            # A thin strip would be scaled to a huge one, only to be cropped.
            image = center_crop(image, [min(length, THINNEST * min(image.size)) for length in reversed(image.size)])
        if mode == "pad":
            image = self._padded(image)
        width = height = edge
        if mode in ("shortest", "longest"):
            side = min(image.size) if mode == "shortest" else max(image.size)
            width, height = (max(1, edge * length // side) for length in image.size)
        corner = round if self.settings.library == "pillow" else math.floor
        top, left = corner((height - size) / 2), corner((width - size) / 2)
        return crop(self._resized(image, width, height), top, left, size, size)

    def _padded(self, image: Image.Image) -> Image.Image:
        if max(image.size) > THINNEST * min(image.size):
            # A thin strip would be padded to a huge square, only to be scaled down.
            image = image.reduce(max(1, max(image.size) // (4 * self.settings.size)))
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * level) for level in self.settings.mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def _resized(self, image: Image.Image | Tensor, width: int, height: int) -> Tensor:
        interpolation = InterpolationMode(self.settings.interpolation)
        if isinstance(image, Tensor):
            return resize_tensor(image, [height, width], interpolation)
        if self.settings.library == "pillow" and self.settings.resize != "tiles":
            return pil_to_tensor(resize(image, [height, width], interpolation))
        return resize_tensor(pil_to_tensor(image), [height, width], interpolation)

    def normalize(self, pixels: Tensor) -> Tensor:
        """(pictures, 3, size, size) bytes as the encoder's floats, on the same device."""
        mean, std = send(torch.tensor([self.settings.mean, self.settings.std]), pixels.device).view(2, 3, 1, 1)
        return pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255).sub_(mean).div_(std)
