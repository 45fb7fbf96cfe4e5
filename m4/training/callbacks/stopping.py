"""The ways to ask a run to save and exit: a signal, a file, a time budget."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Self

from m4.parallel import ranks
from m4.training.callback import Callback
from m4.training.folder.status import INTERRUPTED, STOP_FILE, STOPPED
from m4.training.trainer import Trainer


class StopRequests(Callback):
    """Entered before the model loads, so that a signal during that is kept for the first step."""

    def __init__(self, folder: Path, max_minutes: float | None) -> None:
        self._folder = folder
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else None
        self._signalled: str | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def on_step(self, run: Trainer, metrics: dict[str, Any]) -> None:
        if status := self._pending():
            run.stop(status)

    def _pending(self) -> str | None:
        if ranks.is_main() and (self._folder / STOP_FILE).exists():
            return INTERRUPTED if (self._folder / STOP_FILE).read_bytes().strip() == b"interrupted" else STOPPED
        if self._deadline is not None and time.monotonic() > self._deadline:
            return INTERRUPTED
        return self._signalled

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._signalled == STOPPED:
            raise KeyboardInterrupt
        self._signalled = STOPPED if number == signal.SIGINT else self._signalled or INTERRUPTED
