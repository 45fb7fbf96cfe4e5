"""Traces of chosen steps."""

from typing import Any

import torch

from m4.training.callback import Callback
from m4.training.trainer import Trainer


class Profiler(Callback):
    """For the first rank. Writes a trace, for Perfetto, and a table of the costliest operations."""

    _running: torch.profiler.profile | None = None

    def before_step(self, run: Trainer) -> None:
        if run.step in run.settings.train.profile_steps:
            self._running = torch.profiler.profile(record_shapes=True)
            self._running.start()

    def on_step(self, run: Trainer, metrics: dict[str, Any]) -> None:
        if not (profile := self._running):
            return
        self.close()
        folder = run.folder / "profile"
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"step-{run.step}.json"))
        cost = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
        (folder / f"step-{run.step}.txt").write_text(profile.key_averages().table(sort_by=cost, row_limit=30))

    def close(self) -> None:
        if self._running:
            self._running.stop()
        self._running = None
