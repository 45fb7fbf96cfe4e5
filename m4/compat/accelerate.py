"""accelerate 1.15 and later."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import PartialState


@contextmanager
def state_restored() -> Iterator[None]:
    """Its trackers need a `PartialState`, which would decide the device of every later `Accelerator`."""
    was_set = bool(PartialState._shared_state)
    try:
        yield
    finally:
        if not was_set:
            PartialState._reset_state()
