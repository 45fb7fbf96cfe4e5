"""What the checks have in common: where they run, the tiny run that they use, and how they end."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from m4.config.settings import RunSettings
from m4.devices import dtype_for
from m4.parallel import ranks

Figures = dict[str, Any]

# With grouped heads and a window that is shorter than a document.
_LANGUAGE_MODEL = {
    "model_type": "mistral",
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 12,
    "initializer_range": 0.1,
}
_ENCODER = {
    "model_type": "clip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


class Skipped(Exception):
    """Its message says why the check cannot run here."""


class Wrong(Exception):
    def __init__(self, reason: str, figures: Figures | None = None) -> None:
        super().__init__(reason)
        self.figures = figures or {}


def within(limits: dict[str, float], **figures: Any) -> Figures:
    """The figures, if none is above its limit."""
    shown = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    for name, limit in limits.items():
        if not figures[name] <= limit:
            raise Wrong(f"{name} is {figures[name]:.3g}, above its limit of {limit:g}.", shown)
    return shown


def need_package(name: str) -> None:
    if find_spec(name) is None:
        raise Skipped(f"{name} is not installed.")


@dataclass(frozen=True)
class Site:
    device: torch.device
    # All ranks write here.
    folder: Path

    def need_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Skipped("There is no GPU.")

    def need_bf16(self) -> None:
        if self.device.type == "cuda" and dtype_for("auto", self.device) != torch.bfloat16:
            raise Skipped("This GPU has no bf16.")

    def run(self, name: str, fusion: str = "cross_attention", **train: Any) -> RunSettings:
        """Three steps of two micro-batches on each rank, with tiny random models and generated images."""
        model = {
            "language_model_params": _LANGUAGE_MODEL,
            "vision_model_params": _ENCODER,
            "tokenizer_name": "builtin:bytes",
            "fusion": fusion,
            "cross_layer_interval": 1,
            "alpha_initializer": "ones",
            "resampler_n_latents": 4,
            "resampler_depth": 1,
            "resampler_head_dim": 16,
            "freeze_text_layers": False,
        }
        steps = {
            "steps": 3,
            "global_batch_size": 2 * ranks.world_size(),
            "lr": 1e-3,
            "schedule": "constant",
            "weight_decay": 0,
        }
        steps |= {"output_dir": self.folder / name, "timeout_minutes": 5}
        data = {"seq_len": 128, "train": ["builtin:shapes"]}
        return RunSettings.parse({"model": model, "data": data, "train": steps | train})
