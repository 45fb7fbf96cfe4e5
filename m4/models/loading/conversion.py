"""How stored tensors become a model's, and back. The rules are transformers', which renames some and fuses others."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from m4.compat.transformers import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
    reverted,
)
from m4.models.loading import shards


@dataclass
class Group:
    """Stored tensors that together become one of the model's, or a few."""

    # The first of those. The model may have no such tensor.
    name: str
    converter: WeightConverter | None
    # Each key, with the converter's pattern that it matched.
    patterns: dict[str, str | None] = field(default_factory=dict)

    @property
    def makes_several(self) -> bool:
        return self.converter is not None and len(self.converter.target_patterns) > 1


class Conversion:
    def __init__(self, model: Any, aliases: Mapping[str, Tensor] | None = None) -> None:
        """`aliases` are other names for the model's tensors, such as those from before peft wrapped them."""
        self._model, self.tensors = model, {**(aliases or {}), **model.state_dict(keep_vars=True)}

    def groups(self, keys: Iterable[tuple[str, str]], *, is_published: bool) -> list[Group]:
        """`keys` has each key and what it is called within this model. A checkpoint's need no conversion."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        converter_for = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        plain: list[Group] = []
        fused: dict[str, Group] = {}
        for key, local in keys:
            name, pattern = rename_source_key(local, renamings, converters, self._model.base_model_prefix, self.tensors)
            if local in self.tensors and not (is_published and name in self.tensors):
                name, pattern = local, None
            if pattern is None:
                plain.append(Group(name, None, {key: None}))
            else:
                fused.setdefault(name, Group(name, converter_for[pattern])).patterns[key] = pattern
        return [*plain, *fused.values()]

    def apply(self, group: Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors, by name."""
        if group.converter is None:
            return {group.name: read(*group.patterns)}
        converter = deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.name, key, pattern, partial(read, key))
        results = converter.convert(
            group.name, model=self._outline(self.tensors.__getitem__), config=self._model.config
        )
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def undo(self, group: Group, tensors: dict[str, Tensor], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From what `apply` gave to what it was given, by key. Only the shapes of the `stored` tensors are read."""
        if group.converter is None:
            return dict.fromkeys(group.patterns, tensors[group.name])
        # Asked for the model's shape, a transposition that is made only where needed would not be undone.
        outline = self._outline(lambda _: stored[next(iter(group.patterns))])
        # Submodels may have the same rule, and the group's copy of it may be that of another.
        converter = deepcopy(group.converter)
        converter.scope_prefix = None
        results = reverted(outline, converter, tensors)
        found: dict[str | None, list[Tensor]] = {}
        # They lack the renamings, but come in the order in which the keys were stacked.
        for name in sorted(results, key=dot_natural_key):
            found.setdefault(converter.rename_source_key(name)[1], []).append(results[name])
        return {key: found[pattern].pop(0) for key, pattern in group.patterns.items()}

    def _outline(self, tensor_of: Callable[[str], Tensor]) -> Any:
        """All that a conversion asks of a model. A sharded parameter would not show its shape."""

        def get_parameter(name: str) -> Tensor:
            return torch.empty(shards.full_shape(tensor_of(name)), dtype=tensor_of(name).dtype, device="meta")

        return SimpleNamespace(config=self._model.config, get_parameter=get_parameter)
