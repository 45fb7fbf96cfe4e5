"""How long a checkpoint holds up training, on storage that is made slow."""

import time
from pathlib import Path
from typing import Any

import m4
from benchmarks.shared import Setting
from m4 import files

BYTES_PER_SECOND = 100e6
SAVE_EVERY = 25


class Clock(m4.Callback):
    def __init__(self) -> None:
        self.gaps: dict[int, float] = {}
        self._ended = time.perf_counter()

    def before_step(self, run: Any) -> None:
        self.gaps[run.step - 1] = time.perf_counter() - self._ended

    def on_step(self, run: Any, metrics: dict[str, Any]) -> None:
        self._ended = time.perf_counter()


def saving(setting: Setting, in_background: int) -> dict:
    """Two checkpoints. The last step's, for which there is nothing to overlap with, is left out."""
    flush, writes = files.flush, {}

    def slow_flush(path: Path) -> None:
        if path.parent.name.startswith(".step-") and path not in writes and path.suffix == ".safetensors":
            time.sleep(path.stat().st_size / BYTES_PER_SECOND)
            writes[path] = path.stat().st_size
        flush(path)

    files.flush, clock, folder = slow_flush, Clock(), setting.scratch / "runs"
    model = {"language_model_name": "HuggingFaceTB/SmolLM2-135M", "vision_model_name": "facebook/dinov2-small"}
    config = {
        "model": model | {"image_size": 112, "cross_layer_interval": 2, "resampler_n_latents": 4},
        "data": {"seq_len": 128, "train": "builtin:shapes"},
        "train": {"output_dir": folder, "steps": 3 * SAVE_EVERY, "save_every": SAVE_EVERY, "global_batch_size": 1},
    }
    result = m4.train(config, f"train.background_saves={bool(in_background)}", callbacks=[clock])
    steps, saves = [line["seconds"] for line in result.metrics], (SAVE_EVERY, 2 * SAVE_EVERY)
    usual = sorted(steps)[len(steps) // 2]
    # What the steps beside the writing lose counts as well.
    slowing = sum(steps[SAVE_EVERY:]) - usual * len(steps[SAVE_EVERY:])
    return {
        "stall": sum(clock.gaps[step] for step in saves) / 2,
        "slowing": slowing / 2,
        "bytes": sum(writes.values()) / 3,
    }
