"""What the step loop tells those who watch it."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from m4.code import blamed


class Callback:
    """Every method is optional. Each rank calls its callbacks in their order.

    `run` has `step`, `model`, `processor`, `device`, `folder`, `is_main`, `is_last_step`, `is_validation_step`,
    `save()` and `stop()`.
    """

    def on_start(self, run: Any) -> None:
        """Before a launch's first step. `run.step` is where it resumes."""

    def before_step(self, run: Any) -> None:
        """`run.step` is the step that is about to be taken."""

    def on_step(self, run: Any, metrics: dict[str, Any]) -> None:
        """After a step, before any checkpoint of it. It may add to `metrics`, and call `run.stop()`."""

    def on_save(self, run: Any, checkpoint: Path) -> None:
        """A checkpoint is whole on disk. Training may have gone a few steps further while it was written."""

    def on_end(self, run: Any, status: str) -> None:
        """The launch has ended well. If `status` is `finished`, `final/` is written."""

    def close(self) -> None:
        """The last call after `on_start`, however the launch ends."""

    def state_dict(self) -> Any:
        """JSON values. The first rank's are saved in checkpoints, and given to `load_state_dict` before `on_start`."""

    def load_state_dict(self, state: Any) -> None: ...


class Collective(Callback):
    """One in which the ranks work together. If it fails on one alone, the others cannot be reached to save."""


def by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """Names for their saved state, which do not change when callbacks of other classes come or go."""
    named: dict[str, Callback] = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind}.{seen[kind]}"] = callback
        seen[kind] += 1
    return named


def check_state(callback: Callback) -> None:
    """Now, rather than at the first checkpoint."""
    with blamed("train.callbacks", f"the state_dict of {type(callback).__name__} must give JSON values"):
        json.dumps(callback.state_dict())
