"""Working with a GPU: sending it nested tensors without waiting, and choosing among its kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def map_leaves(value: Any, kind: type[T], change: Callable[[T], Any]) -> Any:
    """The same dicts and dataclasses, with everything of one kind in them changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, change) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_leaves({f.name: getattr(value, f.name) for f in fields(value)}, kind, change))
    return value


def send(value: T, device: torch.device) -> T:
    """The host's tensors in `value` go through pinned memory, from which a GPU fetches them when it gets there."""
    if device.type == "cpu":
        return value

    def one(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.device.type == "cpu":
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_leaves(value, Tensor, one)


def send_ahead(values: list[T], device: torch.device) -> Iterator[T]:
    """Each value on the device. On a GPU, a second stream copies the next one while this one is in use."""
    if device.type != "cuda":
        yield from (send(value, device) for value in values)
        return
    working, copying = torch.cuda.current_stream(device), _copying_stream(device)
    for value in values:
        # The host runs ahead of the GPU, so this copy starts while the work on the last value is still queued.
        with torch.cuda.stream(copying):
            sent = send(value, device)
        working.wait_stream(copying)
        map_leaves(sent, Tensor, lambda tensor: tensor.record_stream(working))
        yield sent


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one: each stream has a memory pool of its own."""
    return torch.cuda.Stream(device)


@contextmanager
def without_planned_attention() -> Iterator[None]:
    """Keep SDPA from choosing cuDNN, which builds a plan for each new shape. Here most calls have a new one."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """By default a GPU rounds an fp32 convolution's inputs to ten bits, and so differs from a CPU."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def dtype_for(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32
