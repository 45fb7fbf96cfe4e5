"""How much memory a run takes."""

import ctypes
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_MMAP_THRESHOLD = -3


def peak_gib(device: torch.device) -> float:
    """So far: of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextmanager
def freed_tensors_given_back(device: torch.device) -> Iterator[None]:
    """glibc keeps the holes that freed tensors leave, which undoes sharding and activation checkpointing on a CPU.

    Inside, each large tensor has pages of its own. That is slower, so it is for runs that ask to save memory.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:
        # The threshold cannot be read. Left alone, glibc raises it to this as large tensors are freed.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
