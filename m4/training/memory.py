"""How much memory a run takes."""

import ctypes
import platform
import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# glibc's settings cannot be read. Left alone, they come to these as large tensors are freed.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}


def peak_gib(device: torch.device) -> float:
    """So far: of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def freed_tensors_given_back(device: torch.device) -> AbstractContextManager[None]:
    """glibc keeps the holes that freed tensors leave, which undoes sharding and activation checkpointing on a CPU.

    Inside, each large tensor has pages of its own. That is slower, so it is for runs that ask to save memory.
    """
    return _allocating(device, {_MMAP_THRESHOLD: 2**20})


def freed_tensors_reused(device: torch.device) -> AbstractContextManager[None]:
    """glibc returns large tensors to the system, which then has to map and clear their pages again in every step."""
    return _allocating(device, {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1})


@contextmanager
def _allocating(device: torch.device, settings: dict[int, int]) -> Iterator[None]:
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in settings.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
