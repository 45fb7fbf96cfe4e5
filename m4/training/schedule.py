"""How long a run is, and how its learning rate rises and falls."""

import math
from dataclasses import dataclass

from m4.checkpoints.checkpoint import Progress
from m4.config.train import TrainSettings
from m4.data.sampling.epochs import Epochs


@dataclass(frozen=True)
class Schedule:
    """How many steps the epochs take depends on packing, so in a run of epochs the rate falls with the records used."""

    settings: TrainSettings
    epochs: Epochs | None
    progress: Progress

    @property
    def is_over(self) -> bool:
        if self.epochs:
            return self.progress.records >= self.epochs.records
        return self.progress.step == self.settings.steps

    @property
    def steps(self) -> int:
        """In all. For epochs it is an estimate, until the last step."""
        if not self.epochs:
            return self.settings.steps or 0
        if not self.progress.records:
            return math.ceil(self.epochs.records / self.settings.global_batch_size)
        return -(-self.progress.step * self.epochs.records // self.progress.records)

    def factor(self) -> float:
        """The share of the peak rate for the step under way, whose records have been counted."""
        settings, progress = self.settings, self.progress
        if not self.epochs:
            return lr_factor(settings, progress.step)
        if progress.default_warmup is None:
            progress.default_warmup = _default_warmup(self.steps)
        warmup = progress.default_warmup if settings.warmup_steps is None else settings.warmup_steps
        if progress.step <= warmup + 1:
            progress.records_at_peak = progress.records
        if progress.step <= warmup:
            return progress.step / warmup
        first = progress.records_at_peak
        return _decayed(settings, (progress.records - first) / max(1, self.epochs.records - first))


def lr_factor(settings: TrainSettings, step: int) -> float:
    """The share of the peak rate at a step, counted from 1, in a run of so many steps."""
    assert settings.steps
    warmup = _default_warmup(settings.steps) if settings.warmup_steps is None else settings.warmup_steps
    if step <= warmup:
        return step / warmup
    return _decayed(settings, (step - warmup - 1) / max(1, settings.steps - warmup - 1))


def _default_warmup(steps: int) -> int:
    return min(2000, steps // 20)


def _decayed(settings: TrainSettings, done: float) -> float:
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.schedule]
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
