"""A group over which the ranks' hosts talk, and on which they wait for one whose work moves on."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from m4.parallel.traffic import Traffic

REPORTS_IN_A_TIMEOUT = 10


class Channel:
    """The ranks meet in rounds. One that is still at work takes part from a thread, and says whether it has moved.

    So no collective waits for long, and the group's own time-out is left to find a rank that is gone.
    """

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._group, self._seconds = group, timeout.total_seconds()
        # Whoever uses the group holds it.
        self._lock = threading.RLock()
        self._depth = 0
        self._failure: RuntimeError | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._report, args=(Traffic(),), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Every rank enters, and calls `meet` afterwards."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextmanager
    def exchange(self) -> Iterator[Any]:
        """The group, for one collective. In the midst of work, another rank's thread may be in a round."""
        with self._lock:
            if self._depth:
                self.meet(failed=False)
            yield self._group

    def meet(self, *, failed: bool) -> bool:
        """Wait until all have come, or none has moved for the time-out. Returns whether any has failed."""
        with self._lock:
            last_move = time.monotonic()
            while self._failure is None:
                any_busy, any_moved, any_failed = self._round(failed=failed)
                if not any_busy:
                    return any_failed
                if any_moved:
                    last_move = time.monotonic()
                elif time.monotonic() - last_move > self._seconds:
                    self._failure = dist.DistError("it is running, but has read and written next to nothing.")
            raise self._failure

    def _round(self, *, busy: bool = False, moved: bool = False, failed: bool = False) -> list[bool]:
        flags = torch.tensor([busy, moved, failed], dtype=torch.uint8, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        return flags.bool().tolist()

    def _report(self, traffic: Traffic) -> None:
        while not self._closed.wait(self._seconds / REPORTS_IN_A_TIMEOUT):
            moved = traffic.has_moved()
            with self._lock:
                if self._depth and self._failure is None:
                    try:
                        self._round(busy=True, moved=moved)
                    except RuntimeError as error:
                        self._failure = error
