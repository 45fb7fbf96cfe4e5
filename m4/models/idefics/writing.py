"""One of our models as a stock Idefics or Idefics3, where it has their shape."""

from copy import deepcopy
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from m4.errors import UsageError, some_of
from m4.models.idefics import keys
from m4.models.idefics.reading import CLIP_FIELDS, LLAMA_FIELDS, OWN_FIELDS, RESAMPLER_FIELDS, fields_of
from m4.models.language.traits import LogitTransform
from m4.models.vloom import VLOOMForCausalLM

_SIGLIPS = ("siglip_vision_model", "idefics3_vision", "smolvlm_vision")


def as_stock_model(model: VLOOMForCausalLM, format: str) -> hf.PreTrainedModel:
    """It shares the weights that need no change."""
    _check_fit(model, format)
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
    stock, report = stock_class.from_pretrained(
        None, config=stock_config, state_dict=renamed, dtype=model.dtype, output_loading_info=True
    )
    if strays := {*report["missing_keys"], *report["unexpected_keys"]}:
        raise UsageError(f"This {config.text_config.model_type} model does not fit {format}: {some_of(strays)}.")
    stock.generation_config = deepcopy(model.generation_config)
    return stock


def _check_fit(model: VLOOMForCausalLM, format: str) -> None:
    config, text = model.config, model.config.text_config
    for key, code in config.own_code.items():
        raise UsageError(
            f"This model does not fit the {format} format: {key} is {code.own_name}, which that cannot run."
        )
    language, encoder = "language_model_name: its", "vision_model_name: its"
    # For each setting, its value and those that the format can have.
    needs: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "fusion": (config.fusion, ("cross_attention" if format == "idefics" else "inline",)),
        "image_markup": (config.image_markup, (format,)),
        "vision_feature_layer": (config.vision_feature_layer, (None,)),
        "drop_class_token": (config.drop_class_token, (False,)),
        f"{language} head's bias": (model.get_output_embeddings().bias is not None, (False,)),
        f"{language} scaling of logits": (model.traits.logit_transform, (LogitTransform(),)),
    }
    if format == "idefics3":
        needs |= {
            "use_resampler": (config.use_resampler, (False,)),
            "projector_type": (config.projector_type, ("linear",)),
            f"{encoder} type": (config.vision_config.model_type, _SIGLIPS),
        }
    else:
        needs |= {
            "pixel_shuffle_factor": (config.pixel_shuffle_factor, (1,)),
            f"{encoder} type": (config.vision_config.model_type, ("clip_vision_model",)),
            f"{language} type": (text.model_type, ("llama",)),
        }
    if format == "idefics" and text.model_type == "llama":
        depth = text.num_hidden_layers
        needs |= {
            "cross_layer_interval": (
                config.cross_layer_interval,
                tuple(n for n in range(1, depth + 1) if not depth % n),
            ),
            "cross_attention_heads": (config.cross_attention_heads, (text.num_attention_heads,)),
            "cross_attention_intermediate_size": (config.cross_attention_intermediate_size, (text.intermediate_size,)),
            "cross_attention_norm_eps": (config.cross_attention_norm_eps, (text.rms_norm_eps,)),
            f"{language} hidden_act": (text.hidden_act, ("silu",)),
            f"{language} head_dim": (text.head_dim, (text.hidden_size // text.num_attention_heads,)),
            f"{language} attention_bias or mlp_bias": (text.attention_bias or text.mlp_bias, (False,)),
        }
    misfits = [
        f"{name} is {value!r}, not {' or '.join(map(repr, allowed))}"
        for name, (value, allowed) in needs.items()
        if value not in allowed
    ]
    if misfits:
        raise UsageError(f"This model does not fit the {format} format:\n  " + "\n  ".join(misfits))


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
    for name in list(weights):
        if name.startswith("vision_model.head."):
            del weights[name]
        elif ".additional_" in name:
            table = name.rsplit(".", 2)[0] + ".weight"
            weights[table] = torch.cat([weights[table], weights.pop(name)])[: config.num_tokens]
    text.vocab_size = config.num_tokens
    return hf.Idefics3ForConditionalGeneration, hf.Idefics3Config(
        text_config=text,
        vision_config=encoder,
        scale_factor=config.pixel_shuffle_factor,
        image_token_id=config.image_token_id,
        tie_word_embeddings=text.tie_word_embeddings,
        pad_token_id=text.pad_token_id,
    )
