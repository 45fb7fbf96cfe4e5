"""LoRA through peft. It lives in a run only: whatever is read from a checkpoint as a model has it merged."""

import logging
import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from m4.config.settings import LoraSettings
from m4.errors import UsageError, some_of
from m4.models.loading import shards
from m4.models.loading.initialization import seeded
from m4.models.parts import encoder_of, language_model_of, parts_of

logger = logging.getLogger(__name__)


def add_lora(model: Any, settings: LoraSettings | None, seed: int) -> None:
    if settings is None:
        return
    import peft

    trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
    adapted: list[str] = []
    parts = parts_of(model)
    part_of = {weight: parts[name] for name, weight in model.named_parameters()}
    for name in settings.backbones:
        backbone = language_model_of(model) if name == "language" else encoder_of(model)
        head = list(model.get_output_embeddings().modules())
        own = {
            path: layer
            for path, layer in backbone.named_modules()
            if type(layer) in (nn.Linear, Conv1D) and part_of[layer.weight] == name and layer not in head
        }
        if any(trained[layer.weight] for layer in own.values()):
            raise UsageError(f"model.lora adapts the {name} model, which is not frozen. Choose one of the two.")
        layers = {
            path: layer for path, layer in own.items() if not settings.modules or path.endswith(tuple(settings.modules))
        }
        if not layers:
            raise UsageError(
                f"model.lora.modules: the {name} model has no linear layer named as in {settings.modules}."
            )
        adapted += layers
        _name_fused_experts(backbone, name, settings.modules)
        transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
        config = peft.LoraConfig(
            r=settings.rank, lora_alpha=settings.alpha, target_modules=list(layers), fan_in_fan_out=transposed
        )
        with shards.sharded_like(model, backbone), seeded(seed, name):
            peft.inject_adapter_in_model(config, backbone)
    if unmatched := [end for end in settings.modules if not any(path.endswith(end) for path in adapted)]:
        logger.warning("model.lora.modules: %s matches no linear layer, and adapts nothing.", ", ".join(unmatched))
    # peft freezes everything else, the added rows included.
    for parameter, wanted in trained.items():
        parameter.requires_grad_(wanted)


def _name_fused_experts(backbone: nn.Module, name: str, ends: list[str]) -> None:
    """A mixture keeps all its experts in one tensor, which is no linear layer."""
    fused = {
        path.rpartition(".")[2]
        for path, weight in backbone.named_parameters()
        if "experts" in path and len(shards.full_shape(weight)) == 3
    }
    if fused and (not ends or any(re.search(r"gate|up|down|w\d|expert", end) for end in ends)):
        logger.warning(
            "model.lora does not adapt the experts of the %s model (%s), which are fused.", name, some_of(fused)
        )
