"""Encoders from each library, against the library's own model and preprocessing."""

import json
import pickle
import shutil
from copy import deepcopy

import open_clip
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModel

from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.errors import UsageError
from m4.models import vision
from m4.models.connectors.connector import pixel_shuffle
from m4.training.setup_vision_model import vision_model_name_to_model
from tests.tiny import make_image, prompt, save_open_clip, save_timm


def tokens_of(model, pixels):
    return vision.encode(model.vision_model, model.config.vision_config, pixels)


@pytest.mark.parametrize("kind", ["clip", "siglip", "vit", "dinov2"])
def test_transformers_encoders(backbones, kind):
    model, processor = backbones.compose(kind=kind)
    folder = backbones.vision(kind)
    pixels = processor.image_processor(make_image(0)).pixel_values
    own = AutoImageProcessor.from_pretrained(folder)(make_image(0), return_tensors="pt").pixel_values
    assert_close(pixels, own)
    tower = vision_model_name_to_model(folder, AutoModel.from_pretrained(folder))
    assert_close(tokens_of(model, pixels), tower(pixels).last_hidden_state, rtol=0, atol=0)

    larger, processor = backbones.compose(kind=kind, image_size=24, fusion="inline", pixel_shuffle_factor=2)
    batch = prompt(processor, "<image>")
    assert (batch.input_ids == larger.config.image_token_id).sum() == 9
    assert larger(**batch).logits.isfinite().all()


@pytest.mark.parametrize("prefix", ["", "timm:", "timm:local-dir:"])
@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_timm_encoders(backbones, architecture, prefix, tmp_path):
    source = save_timm(architecture, tmp_path)
    model, processor = backbones.compose(vision_model_name=f"{prefix}{tmp_path}")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source))
    square = make_image(0, (50, 63))
    pixels = processor.image_processor(square).pixel_values
    assert_close(pixels[0], transform(square))
    expected = source.forward_features(pixels)
    expected = expected.flatten(2).mT if expected.ndim == 4 else expected
    assert_close(tokens_of(model.train(), pixels), expected)


@pytest.mark.parametrize("naming", ["folder", "prefixed", "architecture and file"])
def test_open_clip_encoders(backbones, naming, tmp_path):
    source = save_open_clip(tmp_path)
    name = {"folder": tmp_path, "prefixed": f"open_clip:{tmp_path}"}.get(naming)
    if name is None:
        (tmp_path / "Tiny.json").write_text(json.dumps(open_clip.get_model_config(f"local-dir:{tmp_path}")))
        open_clip.add_model_config(tmp_path / "Tiny.json")
        name = f"open_clip:Tiny/{tmp_path}/open_clip_model.safetensors"
    model, processor = backbones.compose(vision_model_name=name)
    transform = open_clip.image_transform(16, is_train=False)
    pixels = processor.image_processor(make_image(0, (30, 45))).pixel_values
    assert_close(pixels[0], transform(make_image(0, (30, 45))))
    source.visual.output_tokens = True
    pooled, patches = source.visual(pixels)
    tokens = tokens_of(model, pixels)
    assert_close(tokens[:, 1:], patches)
    assert_close(tokens[:, 0] @ source.visual.proj, pooled)
    assert backbones.compose(vision_model_name=name, image_size=24)[0].config.vision_grid == 6


@pytest.mark.parametrize("kind", ["siglip", "test_vit", "open_clip"])
def test_a_copy_or_a_pickle_of_an_encoder_gives_the_same_tokens_from_weights_of_its_own(backbones, kind):
    model, _ = backbones.compose(kind=kind, image_fit="native")
    patch = model.config.image_settings["patch"]
    pixels = torch.randn(1, 3, 2 * patch, 5 * patch)
    expected, copies = tokens_of(model, pixels), [deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.vision_model.to("meta")
    for copy in copies:
        assert_close(tokens_of(copy, pixels), expected, rtol=0, atol=0)


SWIN = {"pretrained": False, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}


@pytest.mark.parametrize("library", ["transformers", "timm", "timm with computed buffers", "open_clip"])
def test_a_tuned_tower_is_saved_and_loads_without_its_sources(backbones, library, tmp_path):
    sources = tmp_path / "sources"
    shutil.copytree(backbones.language(), sources / "lm")
    settings = {"vision_model_name": sources / "eye", "freeze_vision_layers": False}
    if library == "transformers":
        shutil.copytree(backbones.vision("siglip"), sources / "eye")
    elif library == "timm":
        save_timm("test_resnet", sources / "eye")
    elif library == "open_clip":
        save_open_clip(sources / "eye")
    else:
        settings |= {
            "vision_model_name": "timm:swin_tiny_patch4_window7_224",
            "vision_model_params": SWIN,
            "image_size": 16,
        }
    model = VLOOMForCausalLM.from_pretrained_models(sources / "lm", alpha_initializer="ones", **settings)
    processor = VLOOMProcessor.for_model(model)
    batch, untuned = prompt(processor, "<image>A photo"), next(model.vision_model.parameters()).clone()
    model.train()(**batch, labels=batch.input_ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not torch.equal(next(model.vision_model.parameters()), untuned)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    shutil.rmtree(sources)

    loaded = VLOOMForCausalLM.from_pretrained(tmp_path / "model")
    again = prompt(VLOOMProcessor.from_pretrained(tmp_path / "model"), "<image>A photo")
    assert_close(loaded(**again).logits, model.eval()(**batch).logits, rtol=0, atol=0)
    embedding, head = loaded.get_input_embeddings(), loaded.get_output_embeddings()
    assert head.weight is embedding.weight and head.additional_fc.weight is embedding.additional_embedding.weight
    assert all(weight.requires_grad for weight in loaded.vision_model.parameters())
    assert not embedding.weight.requires_grad


def test_pixel_shuffle_equals_idefics3s():
    from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

    tokens = torch.randn(2, 37, 5)
    assert torch.equal(
        pixel_shuffle(tokens, (6, 6), 3), Idefics3Connector.pixel_shuffle(None, tokens[:, 1:].contiguous(), 3)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pixel_shuffle_factor": 3}, "does not divide"),
        ({"vision_model_name": "timm:no_such_net"}, "no_such_net"),
        ({"vision_model_name": "open_clip:ViT-B-33/openai"}, "Did you mean 'ViT-B-32'"),
        ({"vision_model_name": "open_clip:ViT-B-32/nonsense"}, "tags for ViT-B-32"),
        ({"vision_model_name": "/no/such/folder"}, "not a folder here"),
        ({"vision_model_params": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
    ],
)
def test_mistakes_are_named(backbones, settings, message):
    with pytest.raises(UsageError, match=message):
        backbones.compose(**settings)


def test_swapped_backbones_and_missing_weights_are_refused(backbones, tmp_path):
    with pytest.raises(UsageError, match="not a vision encoder"):
        backbones.compose(vision_model_name=backbones.language())
    with pytest.raises(UsageError, match="not a causal language model"):
        VLOOMForCausalLM.from_pretrained_models(backbones.vision(), vision_model_name=backbones.vision())
    shutil.copytree(backbones.vision(), tmp_path, dirs_exist_ok=True)
    save_file({"layernorm.weight": torch.ones(24)}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="has no weights for"):
        backbones.compose(vision_model_name=tmp_path)
