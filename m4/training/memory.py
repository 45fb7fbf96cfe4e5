"""How much memory a run takes."""

import ctypes
import platform
import resource

import torch

_M_MMAP_THRESHOLD = -3


def peak_gib(device: torch.device) -> float:
    """So far: of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def give_freed_tensors_back(device: torch.device) -> None:
    """glibc keeps the holes that freed tensors leave, which undoes sharding and activation checkpointing on a CPU.

    From here on each large tensor has pages of its own. That is slower, so it is for runs that ask to save memory.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
