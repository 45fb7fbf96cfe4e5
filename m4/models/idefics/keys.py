"""What each weight is called there and here. The tables are read in both directions."""

import re

_BLOCK = "model.gated_cross_attn_layers.{}.", "cross_attention.{}."
_PERCEIVER = "model.perceiver_resampler.blocks.{}.", "connector.resampler.layers.{}."


def _within(prefixes: tuple[str, str], *pairs: tuple[str, str]) -> list[tuple[str, str]]:
    return [(prefixes[0] + theirs, prefixes[1] + ours) for theirs, ours in pairs]


# Pairs of prefixes, theirs and ours; the first that fits is taken. {} is a layer's number.
PREFIXES = {
    "idefics": [
        *_within(
            _BLOCK,
            ("cross_attn.q_layer_norm.", "q_norm."),
            ("cross_attn.k_layer_norm.", "k_norm."),
            *((f"cross_attn.{name}_proj.", f"{name}_proj.") for name in "qkvo"),
            *((f"mlp.{name}_proj.", f"{name}_proj.") for name in ("gate", "up", "down")),
            ("input_layernorm.", "attention_norm."),
            ("post_attention_layernorm.", "mlp_norm."),
            ("alpha_", "alpha_"),
        ),
        *_within(
            _PERCEIVER,
            ("0.context_layer_norm.", "context_norm."),
            ("0.latents_layer_norm.", "latents_norm."),
            ("0.q_layer_norm.", "q_norm."),
            ("0.k_layer_norm.", "k_norm."),
            *((f"0.{name}_proj.", f"{name}_proj.") for name in "qkv"),
            ("0.output_proj.", "o_proj."),
            ("1.ln.", "mlp_norm."),
            ("1.fc.", "up_proj."),
            ("1.c_proj.", "down_proj."),
        ),
        ("model.perceiver_resampler.latents", "connector.resampler.latents"),
        ("model.perceiver_resampler.layer_norm.", "connector.resampler.norm."),
        ("model.vision_model.", "vision_model."),
        ("model.", "language_model.model."),
        ("lm_head.", "language_model.lm_head."),
    ],
    "idefics3": [
        ("model.vision_model.", "vision_model."),
        ("model.connector.modality_projection.proj.", "connector.projector."),
        ("model.text_model.", "language_model.model."),
        ("lm_head.", "language_model.lm_head."),
    ],
}
PREFIXES["smolvlm"] = PREFIXES["idefics3"]


def ours(key: str, format: str) -> str:
    return _renamed(key, PREFIXES[format])


def theirs(key: str, format: str) -> str:
    return _renamed(key, [(target, source) for source, target in PREFIXES[format]])


def _renamed(key: str, pairs: list[tuple[str, str]]) -> str:
    for source, target in pairs:
        if found := re.match(re.escape(source).replace(r"\{\}", r"(\d+)"), key):
            return target.format(*found.groups()) + key[found.end() :]
    return key
