"""Any optimiser's state as JSON and named tensors, and back."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# These follow from the run's settings, or are set anew for each step.
_NOT_STATE = ("params", "lr", "param_groups", "state", "defaults", "found_inf", "grad_scale", "_at_start")


def encoded(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for a value. Its tensors go into `tensors`, under names that begin with `name`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, list | tuple):
        items = [encoded(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encoded(item, f"{name}/{key}", tensors) for key, item in value.items()}}
    raise TypeError(f"a {type(value).__name__} in its state cannot be saved")


def decoded(value: Any, read: Callable[[str], Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return read(content)
    if kind == "dict":
        return {key: decoded(item, read) for key, item in content.items()}
    return (list if kind == "list" else tuple)(decoded(item, read) for item in content)


def placed(state: dict[str, Any], group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A copy of a parameter's state where torch keeps it: the step count is on the host unless the step is fused."""
    tensors: dict[str, Tensor] = {}
    layout, on_host = encoded(state, "", tensors), not (group.get("fused") or group.get("capturable"))
    return decoded(layout, lambda name: tensors[name].to("cpu" if on_host and name == "/step" else device, copy=True))


def note_start(optimizer: Optimizer) -> None:
    vars(optimizer)["_at_start"] = {place: layout for place, (layout, _) in _shared(optimizer).items()}


def shared_state(optimizer: Optimizer) -> dict[str, Any]:
    """What belongs to no one parameter, and may have changed since the optimiser was made."""
    at_start, holders, found = vars(optimizer).get("_at_start", {}), _holders(optimizer), {}
    for (holder, key), (layout, has_tensors) in _shared(optimizer).items():
        if has_tensors or at_start.get((holder, key), ...) != layout:
            found[f"{holder}:{key}"] = holders[holder][key]
    return found


def set_shared_state(optimizer: Optimizer, shared: dict[str, Any], device: torch.device) -> None:
    holders = _holders(optimizer)
    for place, value in placed(shared, {}, device).items():
        holder, _, key = place.partition(":")
        holders[holder][key] = value


def _holders(optimizer: Optimizer) -> dict[str, Any]:
    groups = {f"{group['part']}/{group['kind']}": group for group in optimizer.param_groups}
    return {"attributes": vars(optimizer), "state": optimizer.state, **groups}


def _shared(optimizer: Optimizer) -> dict[tuple[str, str], tuple[Any, bool]]:
    found = {}
    for holder, entries in _holders(optimizer).items():
        for key, value in entries.items():
            if isinstance(key, str) and key not in _NOT_STATE:
                tensors: dict[str, Tensor] = {}
                # Hooks and the like are no state. The trial finds it if something that matters is lost here.
                with suppress(TypeError):
                    found[holder, key] = encoded(value, "", tensors), bool(tensors)
    return found
