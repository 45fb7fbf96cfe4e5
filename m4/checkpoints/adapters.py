"""LoRA in a checkpoint. Whatever is read from one as a model has its adapters merged."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from m4.models.loading.weights import WeightFiles

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def plain_name(name: str) -> str:
    """What a weight was called before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def merge_recipe(model: nn.Module) -> dict[str, dict[str, Any]]:
    """For each adapted layer, what `merged` needs to know."""
    adapted = ((name, layer) for name, layer in model.named_modules() if hasattr(layer, "lora_A"))
    return {name: {"scale": layer.scaling["default"], "transposed": layer.fan_in_fan_out} for name, layer in adapted}


def merged(files: WeightFiles, recipe: dict[str, dict[str, Any]]) -> WeightFiles:
    """The same weights with the adapters added in, in fp32, as each is read."""

    def read(name: str) -> Tensor:
        layer = name.removesuffix(".weight")
        if layer not in recipe:
            return files.read(name)
        change = recipe[layer]["scale"] * files.read(layer + _UP) @ files.read(layer + _DOWN)
        return files.read(name).float() + (change.T if recipe[layer]["transposed"] else change)

    kept = {name: path for name, path in files.file_of.items() if not name.endswith((_DOWN, _UP))}
    return replace(files, file_of=kept, reader=read)
