"""Running a probe in fp32 and on the GPU, whatever the weights' dtype and wherever they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from m4.models.attention import kernel

_CASTS: dict[Any, torch.dtype] = {Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16}
_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__")


@contextmanager
def in_fp32(model: nn.Module, device: torch.device | None = None) -> Iterator[None]:
    """Inside, it computes as an fp32 copy on `device` would. A weight is converted only for the operation that uses it.

    Rounding to bf16 can hide a leak between documents, or look like one. By default the device is the model's own or,
    for a model on the host, the GPU that this process already uses.
    """
    own = next(model.parameters()).device
    if device is None:
        has_gpu = own.type == "cpu" and torch.cuda.is_initialized()
        device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else own
    narrow = {weight.dtype for weight in model.parameters()} & set(_CASTS.values())
    # That check has to run in bf16, so it cannot wait for a forward pass in here.
    kernel.check(device)
    with (
        torch.autocast(device.type, enabled=False),
        _Widened(narrow, device) if narrow or own != device else nullcontext(),
    ):
        yield


class _Widened(TorchFunctionMode):
    """Activations start wide and on the device, and whatever meets one follows it.

    Operations on weights alone, such as ZeRO's gathering, stay as they are.
    """

    def __init__(self, narrow: set[torch.dtype], device: torch.device) -> None:
        super().__init__()
        self.narrow, self.device = narrow, device

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = list(_tensors([*args, *kwargs.values()]))
        if not tensors or name in ("copy_", "__set__"):
            return func(*args, **kwargs)
        first = tensors[0]
        if func is F.embedding:
            return func(first.to(tensors[1].device), *args[1:], **kwargs).to(self.device, torch.float32)
        if _CASTS.get(func) in self.narrow and first.dtype == torch.float32:
            return first
        widens = func in _PRODUCTS or any(tensor.dtype == torch.float32 for tensor in tensors)
        moves = func in _PRODUCTS or any(tensor.device == self.device for tensor in tensors)
        dtypes = dict.fromkeys(self.narrow if widens else (), torch.float32)
        device = self.device if moves else None
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            # What is written to cannot be replaced by a copy.
            device, dtypes = first.device, {torch.float32: first.dtype} if first.dtype in self.narrow else dtypes

        def converted(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(device or value.device, dtypes.get(value.dtype, value.dtype))
            return dtypes.get(value, value) if isinstance(value, torch.dtype) else value

        return func(*_mapped(converted, args), **{key: _mapped(converted, value) for key, value in kwargs.items()})


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in value if type(value) in (list, tuple) else ():
        yield from _tensors(item)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(_mapped(change, item) for item in value) if type(value) in (list, tuple) else change(value)
