"""Decoding a picture in any format and mode."""

import base64
import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from m4.errors import UsageError, first_line, is_passing

ImageInput = Image.Image | str | os.PathLike[str] | bytes | np.ndarray | Tensor
MAX_PIXELS = 100_000_000
THUMBNAIL = 128
# Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000", "ICO", "TGA")


def load_image(source: ImageInput, max_pixels: int = MAX_PIXELS, enough: int | None = None) -> Image.Image:
    """An upright RGB picture, with anything transparent laid on white.

    A JPEG file may come out smaller, but with edges of at least `enough` pixels.
    """
    with _opened(source, max_pixels) as image:
        if enough and image is not source:
            image.draft(None, (enough, enough))
        return _upright_rgb(image)


def image_size(source: ImageInput, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
    """The size that `load_image` would give."""
    with _opened(source, max_pixels) as image:
        # Pillow turns a TIFF by itself.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


@contextmanager
def _opened(source: ImageInput, max_pixels: int) -> Iterator[Image.Image]:
    if isinstance(source, np.ndarray | Tensor):
        source = to_pil_image(source)
    if not isinstance(source, Image.Image | str | os.PathLike | bytes):
        raise UsageError(f"A picture must be a PIL image, a path, bytes or an array, not {type(source).__name__}.")
    name = "the picture" if isinstance(source, bytes | Image.Image) else os.fspath(source)
    if name.startswith(("http://", "https://")):
        raise UsageError(f"{name} is a URL, and URLs are not fetched. Download the picture first.")
    try:
        with ExitStack() as stack:
            image = source
            if not isinstance(image, Image.Image):
                with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                    file = io.BytesIO(image) if isinstance(image, bytes) else image
                    image = stack.enter_context(Image.open(file, formats=_FORMATS))
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))
        raise UsageError(f"Too many pixels in {name}: the limit (max_pixels) is {limit}.") from None
    except FileNotFoundError:
        raise UsageError(f"{name} does not exist.") from None
    except Image.UnidentifiedImageError:
        raise UsageError(f"Cannot decode {name}: its format is unknown.") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        if is_passing(error):
            raise
        raise UsageError(f"Cannot decode {name}: {first_line(error)}") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these to 255 instead of scaling them.
        values = np.asarray(image, dtype=np.float32)
        peak = float(values.max())
        white = 65535 if image.mode.startswith("I;16") or peak > 255 else 1 if image.mode == "F" and peak <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def thumbnail(image: Image.Image) -> str:
    """A data URL."""
    small, encoded = image.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL, THUMBNAIL))
    small.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
