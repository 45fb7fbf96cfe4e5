"""TensorBoard and Weights & Biases, through accelerate's trackers."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import PartialState, tracking

from m4.errors import extra
from m4.training.config.settings import RunSettings


def check_trackers(run: RunSettings) -> None:
    for name in run.train.trackers:
        extra(name, "trackers")


class Trackers:
    """For the first rank."""

    def __init__(self, run: RunSettings, step: int) -> None:
        folder, self._trackers = Path(run.train.output_dir), []
        if run.train.trackers:
            PartialState()
        if "tensorboard" in run.train.trackers:
            self._trackers.append(tracking.TensorBoardTracker("tensorboard", folder, purge_step=step + 1))
        if "wandb" in run.train.trackers:
            # Kept, so that a resumed run continues its curves.
            saved = folder / ".wandb_id"
            if not saved.exists():
                saved.write_text(uuid.uuid4().hex[:12])
            options = {"name": folder.name, "dir": folder, "id": saved.read_text(), "resume": "allow"}
            config = {section: run.resolved()[section] for section in ("model", "data", "train")}
            self._trackers.append(tracking.WandBTracker(run.train.tracker_project, config=config, **options))
        for tracker in self._trackers:
            tracker.start()

    def log(self, metrics: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log(dict(_numbers(metrics, "")), step=metrics["step"])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()


def _numbers(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value
