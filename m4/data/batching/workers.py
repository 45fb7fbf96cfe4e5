"""A loader's worker processes, whose death is noticed only while their data is asked for."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from m4.compat.torch import adopt_workers, stop_workers
from m4.errors import Outage


class Workers:
    """torch would raise at whatever line the trainer is on, even halfway through an update."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._iterator = iter(loader)
        self._processes = adopt_workers(self._iterator)

    def __next__(self) -> Any:
        with self._watched():
            self._check()
            try:
                return next(self._iterator)
            except RuntimeError:
                self._check()
                raise

    def close(self) -> None:
        # They hold nothing, ignore SIGTERM, and may wait for a lock that a dead one took with it.
        for process in self._processes:
            process.kill()
        stop_workers(self._iterator)

    def _check(self, *_: object) -> None:
        for process in self._processes:
            if code := process.exitcode:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                raise Outage(f"A data loader's worker {how}. If memory ran out, lower data.workers.")

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """One that dies halfway through a message would be waited for without end."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGCHLD, self._check)
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, previous)
