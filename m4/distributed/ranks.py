"""The processes of a run. Everything here also works in a single process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from m4.errors import UsageError, first_line

T = TypeVar("T")
# The groups of the main thread and of the background. None stands for torch's default, which a user's script has.
_groups: tuple[Any, Any] = (None, None)
_chosen_group: ContextVar[Any] = ContextVar("group", default=None)


@contextmanager
def with_host_group(timeout: timedelta) -> Iterator[None]:
    """Inside, what the functions here exchange goes over gloo groups of their own, so that no GPU is waited for."""
    global _groups
    before = _groups
    if before[0] is None:
        _groups = dist.new_group(backend="gloo", timeout=timeout), dist.new_group(backend="gloo", timeout=timeout)
    try:
        yield
    finally:
        _groups = before


def for_background() -> Context:
    """In it, a thread's exchanges cannot mingle with the main thread's."""
    context = Context()
    context.run(_chosen_group.set, _groups[1])
    return context


def _group() -> Any:
    return _chosen_group.get() or _groups[0]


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
    dist.all_gather_object(values, value, _group())
    return values


def gather_on_main(value: T) -> list[T]:
    """Every rank's value on the first rank. The others get only their own."""
    if world_size() == 1:
        return [value]
    values: list[Any] | None = [None] * world_size() if is_main() else None
    dist.gather_object(value, values, dst=0, group=_group())
    return values or [value]


def summed(values: ArrayLike) -> np.ndarray:
    return _reduced(values, dist.ReduceOp.SUM)


def highest(values: ArrayLike) -> np.ndarray:
    return _reduced(values, dist.ReduceOp.MAX)


def _reduced(values: ArrayLike, operation: Any) -> np.ndarray:
    result = np.array(values)
    if world_size() > 1:
        dist.all_reduce(torch.from_numpy(result), operation, _group())
    return result


def together(action: Callable[[], T]) -> T:
    """Run an action on every rank; if it fails on one it fails on all, so that none is left waiting."""
    try:
        result = action()
    except Exception as error:
        highest([1])
        fail_together(error)
    if highest([0])[0]:
        fail_together(None)
    return result


def fail_together(own: Exception | None) -> NoReturn:
    """Every rank calls this once they all know that one has failed."""
    told = own
    if own is not None and not isinstance(own, UsageError | OSError):
        told = UsageError(f"Rank {rank()} failed with {type(own).__name__}: {first_line(own)}")
    first = next(error for error in gather(told) if error is not None)
    error = own or first
    vars(error).update(on_all_ranks=True, is_echo=not is_main())
    raise error


def is_on_all_ranks(error: BaseException) -> bool:
    """Whether the other ranks have it too, so that they can still act together."""
    return world_size() == 1 or hasattr(error, "on_all_ranks")


def on_each(action: Callable[[], T]) -> list[T]:
    """As `together`, and gives every rank's result."""
    return gather(together(action))


def on_main(action: Callable[[], T]) -> T:
    """Run an action on the first rank and share its result, or its failure."""
    results: list[Any] = on_each(lambda: action() if is_main() else None)
    return results[0]


def interleaved(shares: list[list[T]]) -> list[T]:
    """Undo dealing a list out to the ranks."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]
