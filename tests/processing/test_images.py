import io

import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from m4.errors import UsageError
from m4.models.vision.backend import ImageSettings
from m4.processing.images import image_size, load_image
from m4.processing.pixels import ImageProcessor
from tests.tiny import make_image

RED, WHITE = (200, 30, 30), (255, 255, 255)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def solid(mode, colour):
    return Image.new(mode, (8, 8), colour)


CASES = {
    "RGBA": (saved(solid("RGBA", (0, 0, 0, 0)), "PNG"), WHITE),
    "half transparent": (saved(solid("RGBA", (0, 0, 0, 128)), "PNG"), (127, 127, 127)),
    "LA": (saved(solid("LA", (0, 0)), "PNG"), WHITE),
    "palette": (saved(solid("P", 0), "PNG", transparency=0), WHITE),
    "colour key": (saved(solid("RGB", RED), "PNG", transparency=RED), WHITE),
    "CMYK": (saved(solid("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "16-bit grey": (saved(Image.fromarray(np.full((8, 8), 257 * 100, np.uint16)), "PNG"), (100, 100, 100)),
    "animated GIF": (saved(solid("RGB", RED), "GIF", save_all=True, append_images=[solid("RGB", WHITE)]), RED),
    "WebP": (saved(solid("RGB", RED), "WEBP", lossless=True), RED),
    "TIFF": (saved(solid("RGB", RED), "TIFF"), RED),
}


@pytest.mark.parametrize("case", CASES)
def test_every_mode_becomes_rgb_with_the_right_tones(case):
    content, colour = CASES[case]
    for source in (content, Image.open(io.BytesIO(content))):
        image = load_image(source)
        assert image.mode == "RGB" and image.getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation(format):
    upright, exif = Image.new("RGB", (16, 32), WHITE), Image.Exif()
    upright.paste(RED, (0, 0, 16, 16))
    exif[0x0112] = 6
    content = saved(upright.rotate(90, expand=True), format, exif=exif, quality=95)
    assert load_image(content).size == image_size(content) == (16, 32)
    assert load_image(content).getpixel((8, 4)) == pytest.approx(RED, abs=8)


@pytest.mark.parametrize("resize", ["squash", "shortest", "longest", "tiles"])
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 2000), (2000, 1)])
def test_tiny_and_thin_images_give_valid_tensors(resize, size):
    fitter = ImageProcessor(ImageSettings(size=16, resize=resize, longest_edge=32))
    pixels = fitter(Image.new("RGB", size, WHITE)).pixel_values
    assert pixels.shape[1:] == (3, 16, 16) and pixels.max() == 1


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 4))
def test_tiles_are_idefics3s(width, height, tiles):
    stock = hf.Idefics3ImageProcessorPil(size={"longest_edge": 16 * tiles}, max_image_size={"longest_edge": 16})
    image = make_image(0, (width, height))
    expected = stock([[image]], return_row_col_info=True)
    fitter = ImageProcessor(ImageSettings(size=16, resize="tiles", longest_edge=16 * tiles))
    assert fitter.grid(image.size) == (expected["rows"][0][0], expected["cols"][0][0])
    assert len(fitter.fit(image)) == len(expected["pixel_values"][0])


def test_an_image_above_the_limit_is_refused_from_its_header():
    with pytest.raises(UsageError, match=r"max_pixels.* 100"):
        load_image(saved(make_image(0), "PNG")[:100], max_pixels=100)


def test_a_reduced_jpeg_is_close_to_a_full_one():
    content = saved(make_image(0, (20, 15)).resize((640, 480), Image.Resampling.BICUBIC), "JPEG")
    reduced, fitter = load_image(content, enough=100), ImageProcessor(ImageSettings(size=100))
    assert reduced.size == (160, 120)
    assert (fitter.fit(reduced).float() - fitter.fit(load_image(content))).abs().mean() < 2
