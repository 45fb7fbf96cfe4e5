"""A run's folder: who may write to it, and which checkpoint a launch goes on from."""

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from m4 import files
from m4.code import own_name_of
from m4.data.dataset import Dataset
from m4.data.places import Place, fingerprint
from m4.distributed import ranks
from m4.errors import UsageError
from m4.models.config import CODE_KEYS
from m4.models.settings import ModelSettings
from m4.training.checkpoints.checkpoint import Checkpoint, Progress, list_checkpoints, newest_checkpoint
from m4.training.config.file import dump_run
from m4.training.config.settings import RunSettings
from m4.training.config.train import TrainSettings
from m4.training.logs import METRICS_FILE

logger = logging.getLogger(__name__)

_NAMED_MODELS = ("pretrained", "language_model_name", "vision_model_name", "tokenizer_name")
# The two deal the records out in different orders.
_LENGTH = "The run's measure of length"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out. The lock dies with its process, so a killed run leaves none behind."""

    def claim() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lock = stack.enter_context((folder / ".lock").open("a+"))
        lock.seek(0)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UsageError(
                    f"Another run ({lock.read()}) is using {folder}. Stop it, or change output_dir."
                ) from None
            logger.warning("%s cannot be locked (%s): make sure that no other run uses it.", folder, error.strerror)
        lock.truncate(0)
        job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        lock.write(f"process {os.getpid()} on {socket.gethostname()}{job}")
        lock.flush()

    with ExitStack() as stack:
        ranks.on_main(claim)
        yield


def run_identity(run: RunSettings, datasets: list[Dataset]) -> dict[str, Any]:
    """What decides the model and the data order. Files are known by their content, so they may move."""
    identity = {f"model.{key}": value for key, value in run.resolved()["model"].items()}
    for key in _NAMED_MODELS:
        if name := identity.get(f"model.{key}"):
            identity[f"model.{key}"] = {"name": name, "content": _content_of(Path(name))}
    for key in (f"model.{key}" for key in CODE_KEYS):
        if name := identity.get(key):
            identity[key] = own_name_of(name)
    for index, (source, dataset) in enumerate(zip(run.data.train, datasets, strict=True)):
        identity[f"data.train.{index}"] = {"name": source.path, "content": dataset.fingerprint()}
        identity |= {f"data.train.{index}.{key}": value for key, value in source.ordering().items()}
    identity["data.train"] = f"{len(datasets)} sources"
    identity |= {f"data.{key}": getattr(run.data, key) for key in ("seq_len", "packing")}
    identity |= {f"train.{key}": getattr(run.train, key) for key in ("global_batch_size", "seed")}
    identity["train.optimizer"] = own_name_of(run.train.optimizer)
    identity[_LENGTH] = "train.epochs" if run.train.epochs else "train.steps"
    return json.loads(json.dumps(identity))


def _content_of(folder: Path) -> str | None:
    found = sorted([*folder.glob("*.safetensors"), *folder.glob("config.json"), *folder.glob("tokenizer.json")])
    return fingerprint([Place(str(file)) for file in found]) if found else None


def check_same_run(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    differences = []
    # A setting that a later release adds is not in an earlier checkpoint, whose run had its default.
    defaults: dict[str, Any] = {_LENGTH: "train.steps", "train.optimizer": "adamw"}
    if "model.pretrained" not in before | now:
        defaults |= {f"model.{key}": value for key, value in ModelSettings.parse({}).model_dump().items()}
    before = defaults | before
    for key in before.keys() & now.keys() | {key for key in before | now if key.startswith("model.")}:
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == {"name", "content"}:
            if old["content"] and new["content"]:
                if old["content"] != new["content"]:
                    differences.append(f"{key}: the content of {new['name']} is not what {old['name']} held")
            elif old["name"] != new["name"]:
                differences.append(f"{key} was {old['name']!r} and is {new['name']!r}")
        elif old != new:
            differences.append(f"{key} was {old!r} and is {new!r}")
    if differences:
        raise UsageError(
            f"{folder} holds a different run:\n  " + "\n  ".join(sorted(differences)) + "\nRestore those settings, or "
            "choose another output_dir (with model.pretrained to start from this run's weights)."
        )


def starting_point(run: RunSettings, identity: dict[str, Any]) -> Checkpoint | None:
    """The checkpoint to resume from, if any. Nothing is changed yet."""
    folder, wanted = Path(run.train.output_dir), run.train.resume_from_step
    checkpoint = newest_checkpoint(folder)
    if checkpoint is None and (folder / "final").exists():
        raise UsageError(f"{folder} holds a finished model and no checkpoint to resume. Choose another output_dir.")
    # A requeued job has the same command, and must not go back a second time.
    if wanted is not None and (checkpoint is None or checkpoint.progress.rollback != rollback_of(run)):
        available = ranks.on_main(lambda: list_checkpoints(folder))
        if wanted not in available:
            raise UsageError(f"resume_from_step is {wanted}, but {folder} has checkpoints of steps {list(available)}.")
        checkpoint = Checkpoint.open(available[wanted])
    if checkpoint:
        check_same_run(folder, checkpoint.identity, identity)
        _check_length(folder, checkpoint.progress, run.train)
    return checkpoint


def _check_length(folder: Path, progress: Progress, settings: TrainSettings) -> None:
    if settings.steps and progress.step > settings.steps:
        raise UsageError(f"{folder} is at step {progress.step}, beyond train.steps={settings.steps}.")
    if settings.epochs:
        begun = 1 + max(epoch for cursor in progress.cursors for epoch, _ in cursor["streams"])
        if begun > settings.epochs:
            raise UsageError(f"{folder} has begun epoch {begun}, beyond train.epochs={settings.epochs}.")


def rollback_of(run: RunSettings) -> list[Any] | None:
    wanted = run.train.resume_from_step
    return None if wanted is None else [wanted, [list(span) for span in run.train.skip_batches]]


def place_aside(folder: Path) -> Path:
    """A new folder for what a run no longer stands on."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    aside = next(path for number in count(1) if not (path := folder / "abandoned" / f"{stamp}-{number}").exists())
    aside.mkdir(parents=True)
    return aside


def prepare(run: RunSettings, step: int) -> None:
    """Make the folder say that the run stands at `step`. Whatever came later is set aside, not deleted."""
    folder = Path(run.train.output_dir)
    later = [path for number, path in list_checkpoints(folder).items() if number > step]
    if later:
        aside = place_aside(folder)
        (aside / "checkpoints").mkdir()
        (aside / "frozen").symlink_to("../../frozen")
        for path in later:
            path.rename(aside / "checkpoints" / path.name)
        if (folder / METRICS_FILE).exists():
            shutil.copy(folder / METRICS_FILE, aside)
        logger.warning("The checkpoints after step %d are now in %s.", step, aside)
    for leftover in (folder / "checkpoints").glob(".step-*"):
        shutil.rmtree(leftover)
    config = folder / "config.yaml"
    if config.exists() and not config.read_bytes().startswith(b"format_version:"):
        shutil.copy(config, folder / "config.original.yaml")
    files.write_text(config, dump_run(run))
