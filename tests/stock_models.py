"""Tiny random models of transformers' vision-language families, each saved with its own processor."""

import torch
import transformers as hf

from tests.tiny import GATED, TOWER, make_tokenizer

SQUARE = {"height": 16, "width": 16}
QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
QWEN_TAGS = "<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
WITH_VIDEO = ["llava_onevision", "qwen2_5_vl", "qwen3_vl", "internvl"]


def template(image, video=""):
    return (
        "{% for m in messages %}<|go|>{{ m.role }}\n{% for p in m.content %}"
        f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(p.type, p.text) }}}}"
        "{% endfor %}<|end|>\n{% endfor %}{{ '<|go|>assistant\\n' if add_generation_prompt else '' }}"
    )


def tokenizer_with(*others, **named):
    backend = make_tokenizer().backend_tokenizer
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", extra_special_tokens=named
    )
    tokenizer.add_tokens(["<|go|>", "<|end|>", *others], special_tokens=True)
    return tokenizer


def text(tokenizer, kind, **changes):
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": tokenizer.pad_token_id}
    return (
        GATED
        | ids
        | {"model_type": kind, "num_hidden_layers": 2, "initializer_range": 0.2, "max_position_embeddings": 1024}
        | changes
    )


def llava():
    tokenizer = tokenizer_with(image_token="<image>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)
    config = hf.LlavaConfig(
        vision_config=TOWER | {"model_type": "clip_vision_model"},
        text_config=text(tokenizer, "llama"),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return config, hf.LlavaProcessor(
        images, tokenizer, 4, "default", template("<image>"), num_additional_image_tokens=1
    )


def llava_onevision():
    tokenizer, pinpoints = tokenizer_with(image_token="<image>", video_token="<video>"), [[16, 16], [16, 32], [32, 16]]
    ids = {"image_token_index": tokenizer.image_token_id, "video_token_index": tokenizer.video_token_id}
    tower = TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
    config = hf.LlavaOnevisionConfig(
        vision_config=tower, text_config=text(tokenizer, "qwen2"), image_grid_pinpoints=pinpoints, **ids
    )
    images, videos = (
        hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=pinpoints),
        hf.LlavaOnevisionVideoProcessor(size=SQUARE),
    )
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", template("<image>", "<video>"))


def _qwen(name, kind, rope, tower, videos):
    tokenizer = tokenizer_with(**QWEN)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in QWEN.items()}
    tower |= {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
    }
    language = text(
        tokenizer,
        kind,
        head_dim=8,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]} | rope,
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    parts = hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes)
    return getattr(hf, f"{name}Config")(text_config=language, vision_config=tower, **ids), getattr(
        hf, f"{name}Processor"
    )(*parts, chat_template=template(*QWEN_TAGS))


def qwen2_5_vl():
    return _qwen(
        "Qwen2_5_VL", "qwen2_5_vl_text", {}, {"window_size": 16, "fullatt_block_indexes": [1]}, hf.Qwen2VLVideoProcessor
    )


def qwen3_vl():
    tower = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return _qwen("Qwen3VL", "qwen3_vl_text", {"mrope_interleaved": True}, tower, hf.Qwen3VLVideoProcessor)


def gemma3():
    tokenizer = tokenizer_with(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")}
    language = text(
        tokenizer, "gemma3_text", head_dim=8, sliding_window=6, layer_types=["sliding_attention", "full_attention"]
    )
    config = hf.Gemma3Config(
        text_config=language, vision_config=TOWER | {"vision_use_head": False}, mm_tokens_per_image=4, **ids
    )
    return config, hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), tokenizer, template("<start_of_image>"), 4)


def internvl():
    tokenizer = tokenizer_with(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    tower = TOWER | {"image_size": [16, 16], "patch_size": [4, 4]}
    config = hf.InternVLConfig(
        vision_config=tower,
        text_config=text(tokenizer, "qwen2"),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    parts = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=2), tokenizer, hf.InternVLVideoProcessor(size=SQUARE)
    return config, hf.InternVLProcessor(*parts, 4, template("<IMG_CONTEXT>", "<video>"))


def mistral3():
    tokenizer = tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    tower = TOWER | {"model_type": "pixtral", "image_size": 24, "head_dim": 12}
    config = hf.Mistral3Config(
        vision_config=tower,
        text_config=text(tokenizer, "mistral", head_dim=8),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 24}, patch_size={"height": 4, "width": 4})
    return config, hf.PixtralProcessor(images, tokenizer, 4, 2, template("[IMG]"))


def lfm2_vl():
    tokenizer = tokenizer_with("<image>", "<|image_start|>", "<|image_end|>")
    tower = {key: value for key, value in TOWER.items() if key != "image_size"} | {
        "model_type": "siglip2_vision_model",
        "num_patches": 16,
        "vision_use_head": False,
    }
    language = text(tokenizer, "lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
    config = hf.Lfm2VlConfig(
        vision_config=tower,
        text_config=language,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        projector_hidden_size=32,
    )
    images = hf.Lfm2VlImageProcessor(
        do_image_splitting=False, min_image_tokens=1, max_image_tokens=9, encoder_patch_size=4, tile_size=16
    )
    return config, hf.Lfm2VlProcessor(images, tokenizer, template("<image>"))


STOCK = {
    make.__name__: make for make in (llava, llava_onevision, qwen2_5_vl, qwen3_vl, gemma3, internvl, mistral3, lfm2_vl)
}


def save_stock(family, folder):
    torch.manual_seed(0)
    config, processor = STOCK[family]()
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    # Some projectors start at zero, which would hide the pictures.
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return model, processor
