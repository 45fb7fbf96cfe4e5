"""Faster linear layers on AMD's processors.

torch gives fp32 products to Intel's MKL. On AMD's processors that is slower than oneDNN; on Intel's it is the faster
of the two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m4.compat.torch import has_onednn, onednn_linear
from m4.models.loading import shards

# For a smaller weight, the call costs more than it saves.
SMALLEST = 2**16
# Up to this many rows, as in decoding, reading the weight is the whole cost.
FEW_ROWS = 4
_CPU_INFO = Path("/proc/cpuinfo")
IS_FASTER = has_onednn() and _CPU_INFO.exists() and b"AuthenticAMD" in _CPU_INFO.read_bytes()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, up to rounding."""
    if not _suits(weight) or inputs.dtype != weight.dtype or not inputs.numel() or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        threads, has_few_rows = torch.get_num_threads(), inputs.numel() <= FEW_ROWS * weight.shape[1]
        if has_few_rows and threads > 1 and len(weight) % threads == 0 and weight.is_contiguous():
            return _in_slices(inputs, weight, bias, threads)
        return onednn_linear(inputs, weight, bias)
    # Shaped out here: a view that a Function returns may not be changed in place.
    return _Product.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)


@contextmanager
def faster_products(model: nn.Module) -> Iterator[None]:
    """Inside, its plain linear layers use `linear`. Their classes, weights and hooks stay as they are."""
    plain = (layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer))
    layers = [layer for layer in plain if _suits(layer.weight)]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _in_slices(inputs: Tensor, weight: Tensor, bias: Tensor | None, slices: int) -> Tensor:
    """As a batch of products, so that each thread reads its own slice of the weight, once and in order."""
    width = inputs.shape[-1]
    columns = inputs.reshape(-1, width).T.expand(slices, -1, -1)
    products = torch.bmm(weight.view(slices, -1, weight.shape[1]), columns).view(len(weight), -1)
    outputs = products.T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def _suits(weight: Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.is_cpu
    return IS_FASTER and is_plain and weight.numel() >= SMALLEST and not shards.is_sharded(weight)


class _Product(torch.autograd.Function):
    """The gradients' products stay with MKL, which is no slower at them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            upstream @ weight if needs[0] else None,
            upstream.T @ inputs if needs[1] else None,
            upstream.sum(0) if needs[2] else None,
        )
