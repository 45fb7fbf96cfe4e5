"""Reading safetensors files into a model one tensor at a time, so that no rank holds a sharded model whole."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from m4.compat.transformers import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)
from m4.distributed import zero
from m4.errors import UsageError, some_of
from m4.models.loading.sources import Source

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class WeightFiles:
    origin: str
    file_of: Mapping[str, Path]
    # For weights that are stored under other names, or in parts.
    reader: Callable[[str], Tensor] | None = None

    @classmethod
    def at(cls, source: Source) -> "WeightFiles":
        """The weights of a saved model."""
        if single := source.file(SINGLE_FILE):
            return cls.of(source.name, [single])
        index = source.json(INDEX_FILE)
        if index is None:
            raise UsageError(
                f"{source.name!r} has no {SINGLE_FILE}. Pickled weights (.bin) can run code and are not read: if you "
                "trust them, load the model with transformers and save it again with save_pretrained."
            )
        files = {name: source.file(name) for name in sorted(set(index["weight_map"].values()))}
        if absent := [name for name, path in files.items() if path is None]:
            raise UsageError(f"{source.name!r} lacks {some_of(absent)}.")
        return cls.of(source.name, [path for path in files.values() if path])

    @classmethod
    def of(cls, origin: str, paths: list[Path]) -> "WeightFiles":
        file_of: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    file_of |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise UsageError(f"{path} is damaged: {error}") from error
        return cls(origin, file_of)

    def read(self, key: str) -> Tensor:
        if self.reader:
            return self.reader(key)
        # Mapped afresh each time, so that the pages read go when the tensor does.
        with safe_open(self.file_of[key], "pt") as file:
            return file.get_tensor(key)


def load_weights(
    model: nn.Module,
    files: WeightFiles,
    *,
    within: tuple[str, ...] = (),
    optional: frozenset[str] = frozenset(),
    adapt: Callable[[str, Tensor], Tensor] = lambda _, value: value,
) -> set[str]:
    """Fill every weight of `model` but the `optional` ones, and return the names that were filled.

    Where the files hold a larger model, `within` lists the names that this one may have there.
    `adapt` may change each tensor on its way in.
    """
    targets = model.state_dict(keep_vars=True)
    filled: set[int] = set()
    for name, value in converted(model, files, targets, within):
        target, shape = targets[name], zero.full_shape(targets[name])
        value = adapt(name, value)
        if value.shape != shape:
            raise UsageError(f"{name} is {tuple(value.shape)} in {files.origin!r}, but {tuple(shape)} by the config.")
        if id(target) not in filled:
            zero.write(target, value)
        elif not torch.equal(zero.read(target), value.to(target.dtype)):
            raise UsageError(
                f"The config ties {name} to another weight, but they differ in {files.origin!r}. "
                "Set tie_word_embeddings to false in language_model_params."
            )
        filled.add(id(target))
    loaded = {name for name, target in targets.items() if id(target) in filled}
    if missing := targets.keys() - loaded - optional:
        raise UsageError(f"{files.origin!r} has no weights for {some_of(missing)}.")
    return loaded


def converted(
    model: Any, files: WeightFiles, targets: Mapping[str, Tensor], within: tuple[str, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """The files' tensors as the model names and shapes them: transformers renames some and fuses others."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converter_for = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    fused: dict[str, WeightConverter] = {}
    for key, local in _local_keys(files, within):
        name, pattern = local, None
        if local not in targets:
            name, pattern = rename_source_key(local, renamings, converters, model.base_model_prefix, targets)
        if name not in targets:
            continue
        if pattern is None:
            yield name, files.read(key)
        else:
            if name not in fused:
                fused[name] = deepcopy(converter_for[pattern])
            fused[name].add_tensor(name, local, pattern, partial(files.read, key))
    while fused:
        name, converter = fused.popitem()
        for result, value in converter.convert(name, model=model, config=model.config).items():
            yield result, value[0] if isinstance(value, list) else value


def _local_keys(files: WeightFiles, within: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each key that can belong to the model, and what it is called there."""
    keys = sorted(files.file_of, key=dot_natural_key)
    for part in within:
        inside = [(key, key.split(f"{part}.")[-1]) for key in keys if f".{part}." in f".{key}"]
        if inside:
            # A multimodal checkpoint may keep the language model's head outside it.
            return inside + [(key, key) for key in keys if key.startswith("lm_head.")]
    return [(key, key) for key in keys]
