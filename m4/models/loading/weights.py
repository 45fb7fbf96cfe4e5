"""Reading safetensors files into a model one tensor at a time, so that no rank holds a sharded model whole."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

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
PICKLED_FILE = "pytorch_model.bin"


@dataclass(frozen=True)
class WeightFiles:
    origin: str
    file_of: Mapping[str, Path]
    # For weights that are stored under other names, or in parts.
    reader: Callable[[str], Tensor] | None = None

    @classmethod
    def at(cls, source: Source) -> "WeightFiles":
        """The weights of a saved model."""
        for single, read in ((SINGLE_FILE, cls.of), (PICKLED_FILE, cls.of_pickles)):
            if path := source.file(single):
                return read(source.name, [path])
            if index := source.json(f"{single}.index.json"):
                names = sorted(set(index["weight_map"].values()))
                folder = Path(source.folder(*names))
                if absent := [name for name in names if not (folder / name).is_file()]:
                    raise UsageError(f"{source.name!r} lacks {some_of(absent)}.")
                return read(source.name, [folder / name for name in names])
        raise UsageError(f"{source.name!r} has neither {SINGLE_FILE} nor {PICKLED_FILE}.")

    @classmethod
    def of_pickles(cls, origin: str, paths: list[Path]) -> "WeightFiles":
        file_of = {name: path for path in paths for name in _unpickled(path)}
        latest = lru_cache(1)(_unpickled)
        return cls(origin, file_of, lambda name: latest(file_of[name])[name])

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


def _unpickled(path: Path) -> dict[str, Tensor]:
    """Tensors alone, so that no code runs. Files from before torch 1.6 cannot be mapped."""
    try:
        with zero.unsharded():
            return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except (UnpicklingError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and could run code, so it is not read."
        ) from error


def load_weights(
    model: nn.Module,
    files: WeightFiles,
    *,
    within: tuple[str, ...] = (),
    optional: frozenset[str] = frozenset(),
    adapt: Callable[[str, Tensor], Tensor] = lambda _, value: value,
    unused: list[str] | None = None,
) -> set[str]:
    """Fill every weight of `model` but the `optional` ones, and return the names that were filled.

    Where the files hold a larger model, `within` lists the names that this one may have there.
    `adapt` may change each tensor on its way in. `unused` gets the names of those that have no place in the model.
    """
    targets = model.state_dict(keep_vars=True)
    filled: set[int] = set()
    for name, value in converted(model, files, targets, within, unused):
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
    model: Any,
    files: WeightFiles,
    targets: Mapping[str, Tensor],
    within: tuple[str, ...] = (),
    unused: list[str] | None = None,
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
            if unused is not None:
                unused.append(name)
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
