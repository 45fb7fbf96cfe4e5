"""LLaVA-1.5's choices, against transformers' LLaVA."""

import json

import pytest
import torch
import transformers as hf
import yaml
from torch.testing import assert_close

from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.errors import UsageError
from m4.models import vision
from tests.runs import ROOT
from tests.tiny import TOKENS, TOWER, make_image, make_language_model, make_tokenizer

SQUARE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
DEEP = TOWER | {"num_hidden_layers": 4}
TOWERS = {
    "clip": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**DEEP)),
    "siglip": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**DEEP)),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**DEEP)),
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**DEEP)),
}
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]


def recipe(stage):
    return yaml.safe_load((ROOT / f"configs/llava-1.5-stage{stage}.yaml").read_text())["model"]


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def test_the_recipes_model_gives_the_ids_pixels_logits_and_text_of_transformers_llava(tmp_path):
    torch.manual_seed(0)
    language, tower = make_language_model("llama", tie_word_embeddings=False), TOWERS["clip"]()
    settings = recipe(1) | {key: recipe(2)[key] for key in ("image_fit", "chat_template")}
    settings["language_model_name"] = saved(tmp_path / "lm", language, make_tokenizer())
    settings["vision_model_name"] = saved(tmp_path / "eye", tower, hf.CLIPImageProcessor(**SQUARE))
    composed = VLOOMForCausalLM.from_pretrained_models(**settings)
    folder = saved(tmp_path / "ours", composed, VLOOMProcessor.for_model(composed))
    model, processor = VLOOMForCausalLM.from_pretrained(folder), VLOOMProcessor.from_pretrained(folder)

    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    language.resize_token_embeddings(TOKENS + 1)
    config = hf.LlavaConfig(vision_config=tower.config, text_config=language.config, image_token_index=TOKENS)
    stock = hf.LlavaForConditionalGeneration(config).eval()
    stock.model.vision_tower, stock.model.language_model, stock.lm_head = tower, language.model, language.lm_head
    projector = stock.model.multi_modal_projector
    projector.linear_1, _, projector.linear_2 = model.connector.projector
    images = hf.LlavaImageProcessor(**SQUARE, do_pad=True)
    stock_processor = hf.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)

    asked = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert asked == (
        "<s>A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. USER: <image>\nWhat is it? ASSISTANT:"
    )
    given = {
        "text": [asked, "<s><image><image>A red circle"],
        "images": [make_image(0, (40, 23)), make_image(1, (17, 50)), make_image(2, (9, 9))],
        "padding": True,
        "padding_side": "left",
        "return_tensors": "pt",
    }
    ours, theirs = processor(**given), stock_processor(**given)
    assert_close(dict(ours), {name: theirs[name] for name in ours})
    real = ours.attention_mask.bool()
    assert_close(model(**ours).logits[real][:, :TOKENS], stock(**theirs).logits[real][:, :TOKENS], atol=1e-4, rtol=0)
    greedy = {"max_new_tokens": 6, "do_sample": False, "suppress_tokens": [TOKENS], "eos_token_id": 1}
    assert_close(model.generate(**ours, **greedy), stock.generate(**theirs, **greedy, pad_token_id=1))


@pytest.mark.parametrize("layer", [-2, -1, 1])
@pytest.mark.parametrize("kind", TOWERS)
def test_the_feature_layer_is_that_hidden_state_and_later_layers_are_gone(backbones, tmp_path, kind, layer):
    tower, pixels = TOWERS[kind]().eval(), torch.randn(2, 3, 16, 16)
    outputs = []
    layers = next(module for module in tower.modules() if isinstance(module, torch.nn.ModuleList))
    for block in layers:
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    tower(pixels)
    kept = layer if layer > 0 else 5 + layer
    model, _ = backbones.compose(
        vision_model_name=saved(tmp_path, tower), vision_feature_layer=layer, drop_class_token=True
    )
    assert_close(vision.encode(model.vision_model, model.config.vision_config, pixels), outputs[kept - 1][:, -16:])
    assert sum(type(module) is type(layers[0]) for module in model.modules()) == kept


def test_the_feature_layer_of_timm_and_open_clip(backbones):
    import timm

    model, _ = backbones.compose(kind="test_vit", vision_feature_layer=-2, drop_class_token=True)
    pixels = torch.randn(1, 3, 160, 160)
    whole = timm.create_model(f"local-dir:{backbones.vision('test_vit')}", pretrained=True).eval()
    (expected,) = whole.forward_intermediates(pixels, [-2], output_fmt="NLC", intermediates_only=True)
    assert_close(vision.encode(model.vision_model, model.config.vision_config, pixels), expected)

    pixels, outputs = torch.randn(1, 3, 16, 16), []
    whole = backbones.compose(kind="open_clip")[0].vision_model
    whole.transformer.resblocks[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    whole(pixels)
    assert_close(backbones.compose(kind="open_clip", vision_feature_layer=1)[0].vision_model(pixels), outputs[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vision_feature_layer": 2}, "vision_feature_layer is 2, but the encoder has 1 layers"),
        ({"vision_feature_layer": -2, "kind": "test_resnet"}, "vision_feature_layer needs a vision transformer"),
        ({"image_fit": "pad", "max_tiles_per_side": 2}, "Remove image_fit"),
        ({"chat_template": "{% for %}"}, "chat_template, line 1"),
        ({"chat_template": "missing/template.jinja"}, "chat_template"),
    ],
)
def test_what_cannot_work_is_named(backbones, settings, message):
    with pytest.raises(UsageError, match=message):
        backbones.compose(**settings)


def test_image_fit(backbones):
    wide = make_image(0, (64, 16))
    for fit, options in {
        "stretch": {"size": SQUARE["crop_size"], "do_center_crop": False},
        "crop": SQUARE,
    }.items():
        expected = hf.CLIPImageProcessor(**options, image_mean=[0.5] * 3, image_std=[0.5] * 3)(wide).pixel_values[0]
        assert_close(backbones.compose(kind="siglip", image_fit=fit)[1].image_processor(wide).pixel_values[0], expected)
    strip = (
        backbones.compose(kind="siglip", image_fit="pad")[1].image_processor(make_image(0, (90_000, 2))).pixel_values
    )
    assert strip[0, :, 0].abs().max() < 0.01


def test_a_chat_template_is_text_a_file_or_another_models(backbones, tmp_path):
    template = "{% for message in messages %}[{{ message['role'] }}] {{ message['content'] }}{% endfor %}"
    (tmp_path / "mine.jinja").write_text(template)
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    for given in (template, tmp_path / "mine.jinja", tmp_path / "mine.json", saved(tmp_path / "other", tokenizer)):
        model, processor = backbones.compose(chat_template=given)
        assert processor.apply_chat_template(QUESTION) == "<s>[user] <image>What is it?"

    folder = saved(tmp_path / "saved", model, processor)
    (tmp_path / "saved/chat_template.jinja").write_text("edited " + template)
    for changes, start in (({}, "<s>edited [user]"), ({"chat_template": "new " + template}, "<s>new [user]")):
        again = VLOOMProcessor.for_model(VLOOMForCausalLM.from_pretrained(folder, **changes))
        assert again.apply_chat_template(QUESTION).startswith(start)
