"""Images and clips of odd shapes and of great size, and `processor_params`, against the models' own processors."""

import weakref

import numpy as np
import pytest
import torch
import transformers as hf

from m4.data.document import Document, Picture, Text, Turn, Video
from m4.data.settings import EncodingSettings
from m4.errors import UsageError
from m4.families.stock import media
from m4.families.stock.encoding import StockEncoder
from m4.families.stock.processor import StockProcessor
from m4.inference.loading import load_for_inference
from m4.inference.stock import StockPredictor
from m4.models.loading.sources import Source
from m4.models.settings import ModelSettings
from tests.stock_models import STOCK, WITH_VIDEO, save_stock
from tests.tiny import make_image


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")

    def folder_of(family):
        if not (root / family).exists():
            save_stock(family, root / family)
        return root / family

    return folder_of


def encoder_of(folder, **params):
    return StockEncoder(StockProcessor.for_run(Source(str(folder)), ModelSettings(), params), EncodingSettings())


def predictor_of(folder):
    return StockPredictor(load_for_inference(folder)[0], encoder_of(folder))


def chat(*shown):
    return Document((Turn("user"), *shown, Text("What?", False), Turn("assistant"), Text("red")))


@pytest.mark.parametrize("family", STOCK)
def test_tiny_and_thin_images_and_clips_are_taken(family, saved):
    predictor, sizes = predictor_of(saved(family)), [(5, 5), (1, 1), (3, 3), (40, 3), (1, 60), (300, 1), (2, 3000)]
    shown = [Picture(make_image(0, size)) for size in sizes]
    if family in WITH_VIDEO:
        shown += [Video([make_image(0, size)] * count) for size, count in (((20, 3), 2), ((300, 1), 2), ((16, 16), 1))]
    for each in shown:
        assert 0 < predictor.losses([predictor.encoder.whole(chat(each))])[0] < 100


def test_a_video_before_an_image_follows_a_template_that_puts_images_first(saved):
    predictor, image, video = predictor_of(saved("llava_onevision")), Picture(make_image(0)), Video([make_image(1)] * 2)
    losses = [predictor.losses([predictor.encoder.whole(chat(*shown))]) for shown in ((video, image), (image, video))]
    assert losses[0] == losses[1]


def test_a_thin_image_that_the_processor_takes_reaches_it_unchanged(saved):
    encoder, strip = encoder_of(saved("qwen2_5_vl")), make_image(0, (190, 1))
    found = encoder.decoded(encoder.whole(chat(Picture(strip)))).arrays["pixel_values"]
    assert np.array_equal(found, encoder.processor.own.image_processor(strip)["pixel_values"])


@pytest.mark.parametrize("family", STOCK)
def test_large_media_are_decoded_a_few_at_a_time_with_the_same_result(family, saved, monkeypatch):
    alive, most = weakref.WeakValueDictionary(), []

    def tracked(image):
        copy = image.copy()
        alive[id(copy)] = copy
        most.append(len(alive))
        return copy

    shown = [Picture(lambda seed=seed: tracked(make_image(seed, (30 + 5 * seed, 40)))) for seed in range(7)]
    if family in WITH_VIDEO:
        shown.insert(3, Video([make_image(seed, (50, 34)) for seed in range(6)], change=tracked))
    whole = predictor_of(saved(family))
    tokens = whole.encoder.whole(chat(*shown))
    expected = whole.losses([tokens])
    assert max(most) >= 7
    most.clear()
    monkeypatch.setattr(media, "PIXELS_AT_ONCE", 1000)
    sparing = StockPredictor(whole.model, encoder_of(saved(family)))
    again = sparing.encoder.whole(chat(*shown))
    assert again.ids.tolist() == tokens.ids.tolist() and sparing.losses([again]) == pytest.approx(expected, abs=1e-5)
    assert max(most) <= 4


@pytest.mark.parametrize(
    ("family", "params", "message"),
    [
        ("qwen2_5_vl", {"max_pixel": 256}, "takes no 'max_pixel'.*max_pixels"),
        ("llava", {"max_pixels": 256}, "takes no 'max_pixels'"),
        ("qwen3_vl", {"fps": 2}, "model.video_fps"),
    ],
)
def test_a_processor_param_that_would_have_no_effect_is_refused(family, params, message, saved):
    with pytest.raises(UsageError, match=message):
        encoder_of(saved(family), **params)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_max_pixels_limits_each_image_and_frame_and_is_saved(family, saved, tmp_path):
    frames, source = [make_image(seed, (64, 64)) for seed in range(2)], saved(family)

    def pixels(encoder):
        arrays = encoder.decoded(encoder.whole(chat(Picture(frames[0]), Video(frames)))).arrays
        return [int(arrays[f"{kind}_grid_thw"][0, 1:].prod()) * 4**2 for kind in ("image", "video")]

    limited = encoder_of(source, max_pixels=128)
    assert max(pixels(limited)) <= 128 < min(pixels(encoder_of(source)))
    limited.processor.own.save_pretrained(tmp_path)
    theirs = hf.AutoProcessor.from_pretrained(tmp_path).video_processor
    grid = theirs(torch.zeros(2, 3, 64, 64, dtype=torch.uint8), do_sample_frames=False)["video_grid_thw"]
    assert int(grid[0, 1:].prod()) * 4**2 == pixels(limited)[1]


@pytest.mark.parametrize(
    ("family", "params"),
    [
        ("internvl", {"crop_to_patches": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
    ],
)
def test_a_param_wins_over_the_default_that_a_processor_passes_in_each_call(family, params, saved, tmp_path):
    def views(encoder):
        return len(encoder.decoded(encoder.whole(chat(Picture(make_image(0, (64, 32)))))).arrays["pixel_values"])

    changed = encoder_of(saved(family), **params)
    changed.processor.own.save_pretrained(tmp_path)
    assert views(encoder_of(tmp_path)) == views(changed) != views(encoder_of(saved(family)))
