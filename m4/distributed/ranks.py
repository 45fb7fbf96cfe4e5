"""The processes of a run. Everything here also works in a single process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from m4.errors import UsageError

T = TypeVar("T")
# None stands for torch's default group, which is what a user's own script has.
_host_group: Any = None


@contextmanager
def with_host_group(timeout: timedelta) -> Iterator[None]:
    """Inside, what the functions here exchange goes over a gloo group of its own, so that no GPU is waited for."""
    global _host_group
    before = _host_group
    _host_group = before or dist.new_group(backend="gloo", timeout=timeout)
    try:
        yield
    finally:
        _host_group = before


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, _host_group)
    return values


def gather_on_main(value: T) -> list[T]:
    """Every rank's value on the first rank. The others get only their own."""
    if world_size() == 1:
        return [value]
    values: list[Any] | None = [None] * world_size() if is_main() else None
    dist.gather_object(value, values, dst=0, group=_host_group)
    return values or [value]


def summed(values: ArrayLike) -> np.ndarray:
    return _reduced(values, dist.ReduceOp.SUM)


def highest(values: ArrayLike) -> np.ndarray:
    return _reduced(values, dist.ReduceOp.MAX)


def _reduced(values: ArrayLike, operation: Any) -> np.ndarray:
    result = np.array(values)
    if world_size() > 1:
        dist.all_reduce(torch.from_numpy(result), operation, _host_group)
    return result


def on_each(action: Callable[[], T]) -> list[T]:
    """Run an action on every rank; if it fails on one it fails on all, so that none is left waiting."""
    outcome: T | Exception
    try:
        outcome = action()
    except (UsageError, OSError) as error:
        outcome = error
    results = []
    for result in gather(outcome):
        if isinstance(result, Exception):
            raise result
        results.append(result)
    return results


def on_main(action: Callable[[], T]) -> T:
    """Run an action on the first rank and share its result, or its failure."""
    results: list[Any] = on_each(lambda: action() if is_main() else None)
    return results[0]


def interleaved(shares: list[list[T]]) -> list[T]:
    """Undo dealing a list out to the ranks."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]
