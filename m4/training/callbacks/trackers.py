"""TensorBoard and Weights & Biases."""

import sys
import uuid
from collections.abc import Iterator
from typing import Any

from m4.config.settings import RunSettings
from m4.errors import extra
from m4.training.callback import Callback
from m4.training.trainer import Trainer
from m4.urls import urls_in


def check_trackers(run: RunSettings) -> None:
    for name in run.train.trackers:
        extra(name, "trackers")


class Trackers(Callback):
    """For the first rank."""

    _board: Any = None
    _wandb: Any = None

    def on_start(self, run: Trainer) -> None:
        settings, folder = run.settings.train, run.folder
        if "tensorboard" in settings.trackers:
            writer = extra("torch.utils.tensorboard", "trackers").SummaryWriter
            self._board = writer(folder / "tensorboard", purge_step=run.step + 1)
        if "wandb" in settings.trackers:
            # Kept, so that a resumed run continues its curves.
            saved = folder / ".wandb_id"
            if not saved.exists():
                saved.write_text(uuid.uuid4().hex[:12])
            options: dict[str, Any] = {"name": folder.name, "dir": folder, "id": saved.read_text(), "resume": "allow"}
            if any(url.has_secret for word in sys.argv for url in urls_in(word)):
                # Its metadata has the command line.
                options["settings"] = {"x_disable_meta": True}
            config = {section: run.settings.resolved()[section] for section in ("model", "data", "train")}
            self._wandb = extra("wandb", "trackers").init(project=settings.tracker_project, config=config, **options)

    def on_step(self, run: Trainer, metrics: dict[str, Any]) -> None:
        numbers = dict(_numbers(metrics, ""))
        if self._wandb:
            self._wandb.log(numbers, step=run.step)
        if self._board:
            for name, value in numbers.items():
                self._board.add_scalar(name, value, run.step)
            self._board.flush()

    def on_end(self, run: Trainer, status: str) -> None:
        self.close()

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
        self._board = self._wandb = None


def _numbers(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value
