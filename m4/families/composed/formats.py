"""Which stock formats a composed model fits, and which of its settings stand in the way of the others."""

from typing import Any

from m4.errors import UsageError
from m4.models.config import VLOOMConfig
from m4.models.language.traits import LogitTransform
from m4.models.vision import features

FORMATS = ("idefics", "idefics3", "llava", "lfm2_vl", "gguf")
_SIGLIP, _LM, _ENCODER = "siglip_vision_model", "language_model_name: its", "vision_model_name: its"
# For each setting, its value and those that a format can have.
Needs = dict[str, tuple[Any, tuple[Any, ...]]]


def misfits(model: Any, format: str) -> list[str]:
    """The model may be without weights."""
    config = model.config
    if config.own_code:
        return [f"{key} is {code.own_name}, which that cannot run" for key, code in config.own_code.items()]
    needs: Needs = {
        "fusion": (config.fusion, ("cross_attention" if format == "idefics" else "inline",)),
        f"{_LM} head's bias": (model.get_output_embeddings().bias is not None, (False,)),
    }
    if model.device.type != "meta":
        needs[f"{_LM} scaling of logits"] = model.traits.logit_transform, (LogitTransform(),)
    if format != "idefics":
        needs["use_resampler"] = config.use_resampler, (False,)
    needs |= {"idefics": _idefics, "idefics3": _idefics3, "llava": _llava, "lfm2_vl": _lfm2_vl, "gguf": _gguf}[format](
        model
    )
    wrong = ((name, value, allowed) for name, (value, allowed) in needs.items() if value not in allowed)
    return [f"{name} is {value!r}, not {' or '.join(map(repr, allowed))}" for name, value, allowed in wrong]


def check_fit(model: Any, format: str) -> None:
    if found := misfits(model, format):
        raise UsageError(f"This model does not fit the {format} format:\n  " + "\n  ".join(found))


def _last_layer(config: Any) -> Needs:
    return {
        "vision_feature_layer": (config.vision_feature_layer, (None,)),
        "drop_class_token": (config.drop_class_token, (False,)),
    }


def _fit(config: Any, *allowed: str) -> Needs:
    names = {"shortest": "crop", "squash": "stretch"}
    return {"image_fit": (names.get(own := config.image_settings["resize"], own), allowed)}


def _idefics(model: Any) -> Needs:
    config, text = model.config, model.config.text_config
    needs = (
        _last_layer(config)
        | _fit(config, "stretch", "crop")
        | {
            "image_markup": (config.image_markup, ("idefics",)),
            "pixel_shuffle_factor": (config.pixel_shuffle_factor, (1,)),
            f"{_ENCODER} type": (type(config.vision_config).model_type, ("clip_vision_model",)),
            f"{_LM} type": (text.model_type, ("llama",)),
        }
    )
    if text.model_type != "llama":
        return needs
    depth = text.num_hidden_layers
    return needs | {
        "cross_layer_interval": (config.cross_layer_interval, tuple(n for n in range(1, depth + 1) if not depth % n)),
        "cross_attention_heads": (config.cross_attention_heads, (text.num_attention_heads,)),
        "cross_attention_intermediate_size": (config.cross_attention_intermediate_size, (text.intermediate_size,)),
        "cross_attention_norm_eps": (config.cross_attention_norm_eps, (text.rms_norm_eps,)),
        f"{_LM} hidden_act": (text.hidden_act, ("silu",)),
        f"{_LM} head_dim": (text.head_dim, (text.hidden_size // text.num_attention_heads,)),
        f"{_LM} attention_bias or mlp_bias": (text.attention_bias or text.mlp_bias, (False,)),
    }


def _idefics3(model: Any) -> Needs:
    config = model.config
    return _last_layer(config) | {
        "image_markup": (config.image_markup, ("idefics3",)),
        "projector_type": (config.projector_type, ("linear",)),
        f"{_ENCODER} type": (type(config.vision_config).model_type, (_SIGLIP, "idefics3_vision", "smolvlm_vision")),
    }


def _llava(model: Any) -> Needs:
    config, encoder = model.config, model.config.vision_config
    needs = (
        _fit(config, "crop", "stretch", "pad")
        | _plain_language(model)
        | {
            "image_markup": (config.image_markup, ("llava", "idefics")),
            "pixel_shuffle_factor": (config.pixel_shuffle_factor, (1,)),
            f"{_ENCODER} type": (encoder.model_type, ("clip_vision_model", _SIGLIP, "dinov2")),
            f"{_ENCODER} class and register tokens": (getattr(encoder, features.SKIPPED, 0), (0, 1)),
        }
    )
    if encoder.model_type in ("clip_vision_model", _SIGLIP):
        needs["image_size"] = config.image_settings["size"], (encoder.image_size,)
    if encoder.model_type != "clip_vision_model" and config.vision_feature_layer is None:
        # LLaVA cannot take what follows the final norm.
        needs["vision_feature_layer"] = None, (-1, -2)
    return needs


def _lfm2_vl(model: Any) -> Needs:
    config = model.config
    return (
        _fit(config, "native")
        | _plain_language(model)
        | {
            "image_markup": (config.image_markup, ("lfm2",)),
            "vision_feature_layer": (config.vision_feature_layer, (None,)),
            f"{_ENCODER} type": (type(config.vision_config).model_type, (_SIGLIP, "siglip2_vision_model")),
        }
    )


def _gguf(model: Any) -> Needs:
    encoder = model.config.vision_config
    # The converter numbers the projector's layers among the encoder's.
    depth = min(3, getattr(encoder, "num_hidden_layers", 3))
    return _lfm2_vl(model) | {
        f"{_ENCODER} patch_size": (getattr(encoder, "patch_size", None), (16,)),
        f"{_ENCODER} least number of layers": (depth, (3,)),
    }


def _plain_language(model: Any) -> Needs:
    return {f"{_LM} body's name": (model.language_model.base_model_prefix, ("model",))}


def fits(model: Any) -> dict[str, list[str]]:
    """What stands in the way of each format. A model that is transformers' own needs none of them."""
    return (
        {}
        if not isinstance(getattr(model, "config", None), VLOOMConfig)
        else {format: misfits(model, format) for format in FORMATS}
    )


def described(obstacles: dict[str, list[str]]) -> list[str]:
    """As lines for people, with at most two obstacles for a format."""
    fitting = ", ".join(format for format, found in obstacles.items() if not found) or "none of the stock formats"
    others = ((format, "; ".join(found[:2]), len(found) - 2) for format, found in obstacles.items() if found)
    lines = [f"  not as {format}: {first}" + f"; and {more} more" * (more > 0) for format, first, more in others]
    return [f"It can be exported as {fitting}.", *lines] if obstacles else []
