"""`m4.train` and `m4.load`: what the commands do, for scripts and notebooks."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from m4.config.file import load_run
from m4.models.loading import shards
from m4.parallel import ranks
from m4.processing.processor import VLOOMProcessor
from m4.progress import messages_shown
from m4.training import run
from m4.training.callbacks import Callback
from m4.training.callbacks.best import BEST
from m4.training.checkpoints.as_model import load_for_inference
from m4.training.logs import METRICS_FILE, read_lines
from m4.training.status import FINISHED


@dataclass(frozen=True)
class Result:
    # `finished`, `stopped` or `interrupted`.
    status: str
    folder: Path
    # The model, once the run has finished.
    final: Path | None
    # The model that `train.keep_best` chose.
    best: Path | None
    # The rows of metrics.jsonl, those of earlier launches included.
    metrics: list[dict[str, Any]] = field(repr=False)


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    callbacks: Sequence[Callback] = (),
    trust_remote_code: bool = False,
) -> Result:
    """Start or resume a run, as `vloom train` does. Overrides are as in `"train.lr=3e-4"`.

    In a dict, a class or a function may stand for its name, and a data set or a sequence of records for a path.
    Under a launcher every rank calls this.
    """
    settings = load_run(config if isinstance(config, Mapping) else Path(config), overrides, trust_remote_code)
    with messages_shown(always=False):
        status = run.train(settings, callbacks)
    # Hooks tie the model into cycles, and the next run needs its memory.
    gc.collect()
    folder = Path(settings.train.output_dir)
    final = folder / "final" if status == FINISHED else None
    best = folder / BEST if settings.train.keep_best and (folder / BEST).exists() else None
    return Result(status, folder, final, best, read_lines(folder / METRICS_FILE))


def load(
    source: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
) -> tuple[Any, VLOOMProcessor]:
    """The model and its processor, from a saved model, a checkpoint, a run's folder, or a hub id of any of them.

    The model is on a GPU if there is one, and else in fp32. Other keywords are those of `from_pretrained`.
    It is whole, and no other rank takes part, so any one rank of a program may call this.
    """
    with ranks.alone(), shards.unsharded():
        return load_for_inference(os.fspath(source), trust_remote_code=trust_remote_code, **options)
