"""The processes of a run. Everything here also works in a single process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from m4.errors import UsageError

T = TypeVar("T")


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
    dist.all_gather_object(values, value)
    return values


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
