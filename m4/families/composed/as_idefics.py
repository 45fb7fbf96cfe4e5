"""One of our models as a stock Idefics or Idefics3, where it has their shape."""

from copy import deepcopy
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from m4.families.composed.as_stock import built_from, dense_weights
from m4.models.idefics import keys
from m4.models.idefics.reading import CLIP_FIELDS, LLAMA_FIELDS, OWN_FIELDS, RESAMPLER_FIELDS, fields_of
from m4.models.vloom import VLOOMForCausalLM


def as_stock_model(model: VLOOMForCausalLM, format: str) -> hf.PreTrainedModel:
    config, weights = model.config, dict(model.state_dict())
    size = config.image_settings["size"]
    if size != config.vision_config.image_size:
        # We interpolate the position table in every call; there, it must have the right size.
        embeddings: Any = model.vision_model.embeddings
        patches = torch.empty(1, config.vision_tokens, config.vision_width)
        table = embeddings.interpolate_pos_encoding(patches, size, size)[0]
        weights["vision_model.embeddings.position_embedding.weight"] = table.detach().contiguous()
    encoder = fields_of(config.vision_config, CLIP_FIELDS) | {"image_size": size}
    stock_class, stock_config = (_idefics if format == "idefics" else _idefics3)(model, weights, encoder)
    renamed = {keys.theirs(name, format): value for name, value in weights.items()}
    return built_from(model, stock_class, stock_config, renamed)


def _idefics(model: VLOOMForCausalLM, weights: dict[str, Tensor], encoder: dict[str, Any]) -> tuple[Any, Any]:
    config, text = model.config, model.config.text_config
    groups = text.num_attention_heads // text.num_key_value_heads
    for name, value in weights.items():
        if ".additional_" in name:
            weights[name] = value[: config.additional_vocab_size]
        elif ".alpha_" in name and config.alpha_type == "vector":
            weights[name] = value.view(1, 1, -1)
        elif name.startswith("language_model.") and name.endswith(("k_proj.weight", "v_proj.weight")):
            # Idefics has no grouped-query attention: each query head gets its own copy.
            weights[name] = value.unflatten(0, (-1, text.head_dim)).repeat_interleave(groups, dim=0).flatten(0, 1)
    encoder["embed_dim"] = encoder.pop("hidden_size")
    perceiver = {"use_resampler": config.use_resampler, "qk_layer_norms_perceiver": config.resampler_qk_layer_norms}
    return hf.IdeficsForVisionText2Text, hf.IdeficsConfig(
        **fields_of(text, LLAMA_FIELDS),
        **fields_of(config, OWN_FIELDS),
        vocab_size=config.num_pretrained_tokens,
        vision_config=encoder,
        perceiver_config=fields_of(config, RESAMPLER_FIELDS) | perceiver,
    )


def _idefics3(model: VLOOMForCausalLM, weights: dict[str, Tensor], encoder: dict[str, Any]) -> tuple[Any, Any]:
    config, text = model.config, deepcopy(model.config.text_config)
    dense_weights(model, weights)
    text.vocab_size = config.num_tokens
    return hf.Idefics3ForConditionalGeneration, hf.Idefics3Config(
        text_config=text,
        vision_config=encoder,
        scale_factor=config.pixel_shuffle_factor,
        image_token_id=config.image_token_id,
        tie_word_embeddings=text.tie_word_embeddings,
        pad_token_id=text.pad_token_id,
    )
