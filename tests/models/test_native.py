"""Images at their own shape."""

import pytest
import timm
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.errors import UsageError
from m4.models.vision.backend import ImageSettings
from m4.processing.pixels import ImageProcessor
from tests.tiny import FUSIONS, TOWER, make_image

SIZES = (40, 8), (8, 24), (40, 8), (3, 3)
CONNECTORS = {"resampler": {}, "shuffle": {"pixel_shuffle_factor": 2}, "plain": {"use_resampler": False}}


class Pooled(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.out = nn.Linear(in_features, out_features)

    def forward(self, tokens, grid):
        return self.out(nn.functional.avg_pool2d(tokens.mT.unflatten(2, grid), 2).flatten(2).mT)


class EveryOther(Pooled):
    def forward(self, tokens):
        return self.out(tokens[:, ::2])


def batch_of(processor, sizes):
    texts = [f"A<image>photo{' of' * size[0]}"[:20] for size in sizes]
    return processor(
        text=texts, images=[make_image(sum(size), size) for size in sizes], padding=True, return_tensors="pt"
    )


def check_each_alone(model, processor, sizes=SIZES):
    together = batch_of(processor, sizes)
    logits = model(**together).logits
    written = model.generate(**together, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    for row, size in enumerate(sizes):
        alone = batch_of(processor, [size])
        assert_close(logits[row, -alone.input_ids.shape[1] :], model(**alone).logits[0], atol=2e-4, rtol=0)
        assert (
            written[row, -3:].tolist()
            == model.generate(**alone, max_new_tokens=3, min_new_tokens=3, do_sample=False)[0, -3:].tolist()
        )


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("connector", [*CONNECTORS, "own"])
def test_a_batch_of_mixed_shapes_gives_each_images_result_alone(backbones, tmp_path, fusion, connector):
    settings = CONNECTORS.get(connector, {"connector": Pooled})
    model, processor = backbones.compose(fusion=fusion, image_fit="native", max_image_tokens=12, **settings)
    check_each_alone(model, processor)
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    again = VLOOMForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    batch = batch_of(VLOOMProcessor.from_pretrained(tmp_path), SIZES)
    assert_close(again(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("kind", ["siglip", "clip", "vit", "dinov2", "dinov3", "open_clip", "test_vit", "test_resnet"])
def test_every_encoder_takes_any_shape_and_is_unchanged_at_its_own(backbones, kind):
    (fixed, _), (native, processor) = (
        backbones.compose(kind=kind, fusion="inline", use_resampler=False, image_fit=fit) for fit in (None, "native")
    )
    size, patch = (native.config.image_settings[key] for key in ("size", "patch"))
    pixels = torch.randn(2, 3, size, size)
    assert_close(native.encoder_features(pixels), fixed.encoder_features(pixels))
    check_each_alone(native, processor, [(5 * patch, patch), (2 * patch, 3 * patch)])


def test_timm_gives_its_own_dynamic_features(backbones):
    model, _ = backbones.compose(kind="test_vit", image_fit="native")
    theirs = timm.create_model(
        f"local-dir:{backbones.vision('test_vit')}", pretrained=True, dynamic_img_size=True
    ).eval()
    pixels = torch.randn(1, 3, 32, 80)
    assert_close(model.encoder_features(pixels), theirs.forward_features(pixels))


def test_naflex_is_native_by_itself_and_gives_transformers_features(backbones):
    model, processor = backbones.compose(kind="naflex", fusion="inline", use_resampler=False)
    image, folder = make_image(0, (32, 8)), backbones.vision("naflex")
    theirs = hf.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(folder).vision_model(
        *(theirs[key] for key in ("pixel_values", "pixel_attention_mask", "spatial_shapes"))
    )
    images = processor.image_processor
    assert_close(model.encoder_features(images.normalize(images.fit(image))), expected.last_hidden_state)
    assert processor.decode(processor(text="<image>", images=image).input_ids[0]).count("<image>" * 8) == 2


def test_a_fixed_siglip_is_resized_as_naflex_would_be(backbones):
    model, _ = backbones.compose(kind="siglip", image_fit="native")
    weights = model.vision_model.state_dict()
    kernel = next(name for name in weights if name.endswith("patch_embedding.weight"))
    weights[kernel] = weights[kernel].permute(0, 2, 3, 1).flatten(1)
    naflex = hf.Siglip2VisionModel(
        hf.Siglip2VisionConfig(num_patches=16, **{k: v for k, v in TOWER.items() if k != "image_size"})
    )
    naflex.load_state_dict(weights)
    pixels = torch.randn(1, 3, 8, 24)
    patches = pixels.view(1, 3, 2, 4, 6, 4).permute(0, 2, 4, 3, 5, 1).reshape(1, 12, -1)
    expected = naflex.eval()(patches, torch.ones(1, 12), torch.tensor([[2, 6]])).last_hidden_state
    assert_close(model.encoder_features(pixels), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_the_language_model_can_tell_rows_from_columns(backbones, fusion):
    model, processor = backbones.compose(fusion=fusion, image_fit="native")
    model.encoder_features = lambda pixels: torch.ones(len(pixels), 4, TOWER["hidden_size"])
    wide, tall = (
        model(**processor(text="<image>A", images=make_image(0, size), return_tensors="pt")).logits
        for size in ((16, 4), (4, 16))
    )
    assert (wide - tall).abs().max() > 1e-3


def test_what_cannot_keep_a_shape_is_refused_by_name(backbones):
    with pytest.raises(UsageError, match="encoder timm:mixer_s32_224 cannot take images at their own shape"):
        backbones.compose(vision_model_name="timm:mixer_s32_224", image_fit="native")
    with pytest.raises(UsageError, match="a fixed number of tokens, or one for each square"):
        backbones.compose(image_fit="native", connector=EveryOther)
    with pytest.raises(UsageError, match="max_image_tokens needs image_fit: native"):
        backbones.compose(max_image_tokens=9)


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 300))
def test_a_grid_keeps_the_budget_and_the_aspect_ratio_and_enlarges_nothing(width, height, most):
    rows, columns = ImageProcessor(ImageSettings(size=224, resize="native", max_tokens=most)).grid((width, height))
    assert 1 <= rows * columns <= most and rows <= height / 16 + 1 and columns <= width / 16 + 1
    assert min(rows, columns) == 1 or (
        columns / (rows + 1) < width / height * 1.3 and width / height < 1.3 * (columns + 1) / rows
    )
