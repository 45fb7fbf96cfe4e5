"""Writing a run's logs."""

import json
import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from m4 import files
from m4.data.dataset import Skip
from m4.training.callbacks import Callback
from m4.training.logs import METRICS_FILE, SAMPLES_FILE, SKIPPED_FILE, read_lines
from m4.training.trainer import Trainer

logger = logging.getLogger(__name__)

SKIPS_TO_PRINT = 10
SKIPS_TO_REMEMBER = 100_000


class RunLog(Callback):
    """For the first rank. Opened at a step, it forgets what was written after it."""

    def __init__(self, folder: Path, step: int) -> None:
        self._folder = folder
        for name in (METRICS_FILE, SAMPLES_FILE, SKIPPED_FILE):
            kept = [line for line in read_lines(folder / name) if line["step"] <= step]
            files.write_text(folder / name, "".join(json.dumps(line) + "\n" for line in kept))
        self._known = {line["origin"] for line in kept}

    def on_step(self, run: Trainer, metrics: dict[str, Any]) -> None:
        self.add_skips(run.step, run.tally.skips)
        # In place, for the callbacks that follow.
        metrics |= _as_json(metrics)
        self._append(METRICS_FILE, metrics)

    def add_samples(self, step: int, samples: list[dict[str, str]]) -> None:
        for sample in samples:
            self._append(SAMPLES_FILE, {"step": step} | sample)

    def add_skips(self, step: int, skips: list[Skip]) -> None:
        """A record is named once, not in every epoch."""
        for skip in skips:
            if skip.origin in self._known:
                continue
            if len(self._known) < SKIPS_TO_PRINT:
                logger.warning("Skipping %s: %s", skip.origin, skip.reason)
            elif len(self._known) == SKIPS_TO_PRINT:
                logger.warning("More records are skipped; %s names them all.", self._folder / SKIPPED_FILE)
            if len(self._known) < SKIPS_TO_REMEMBER:
                self._known.add(skip.origin)
            self._append(SKIPPED_FILE, {"step": step} | asdict(skip))

    def _append(self, name: str, line: dict[str, Any]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")


def _as_json(value: Any) -> Any:
    """Users' callbacks add tensors, arrays and NaNs. None of that should end a run."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)
