"""How fast a device can be, and compiling a model to get nearer to that."""

import time
from functools import cache

import torch
from torch import nn

from m4.compat.torch import compile_for_any_length
from m4.compat.transformers import wrap_forward


@cache
def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What a large matrix product reaches here, per second: the ceiling for training."""
    on_gpu = device.type == "cuda"
    # A CPU without bf16 instructions takes minutes over a bf16 product.
    side, dtype = (8192, dtype) if on_gpu else (2048, torch.float32)
    matrix, best = torch.ones(side, side, device=device, dtype=dtype), float("inf")
    product = torch.zeros_like(matrix)
    for _ in range(5):
        started = time.perf_counter()
        float(torch.mm(matrix, matrix, out=product)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best


def compile_blocks(blocks: list[nn.Module]) -> None:
    """For any length. Blocks of a class share their code, and hooks and activation checkpointing stay outside it."""
    compiled = {kind: wrap_forward(kind, compile_for_any_length) for kind in set(map(type, blocks))}
    for block in blocks:
        block.__class__ = compiled[type(block)]
