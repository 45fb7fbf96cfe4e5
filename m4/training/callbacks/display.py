"""Progress for a person: a bar on a terminal, a line now and then in a log."""

import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from m4.training.callbacks import Callback
from m4.training.trainer import Trainer

SECONDS_BETWEEN_LINES = 10


class Display(Callback):
    """For the first rank."""

    def on_start(self, run: Trainer) -> None:
        self._steps = run.settings.train.steps
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._last_line = -float("inf")
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=self._steps, completed=run.step)
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def on_step(self, run: Trainer, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, seconds = metrics["step"], sum(line["seconds"] for line in self._recent)
        speed = sum(line["tokens"] for line in self._recent) / seconds
        left = timedelta(seconds=round((self._steps - step) * seconds / len(self._recent)))
        text = f"loss {_number(metrics['loss'])}  {speed:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, description=text)
        if self._bar.disable and (step == self._steps or time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            self._console.print(f"step {step}/{self._steps}  {text}")
        if "val_loss" in metrics:
            gap = f", {metrics['val_blind_gap']:+.4f} with the wrong pictures" if "val_blind_gap" in metrics else ""
            self._console.print(f"step {step}/{self._steps}  validation loss {_number(metrics['val_loss'])}{gap}")


def _number(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
