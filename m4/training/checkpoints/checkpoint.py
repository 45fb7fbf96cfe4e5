"""Checkpoints: what training changes, by parameter name, the same from every engine. The rest is in `frozen/`."""

import json
import logging
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from m4 import files
from m4.distributed import ranks, zero
from m4.errors import UsageError
from m4.models.loading.weights import WeightFiles
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor
from m4.training import adapters
from m4.training.checkpoints import tensor_store
from m4.training.checkpoints.tensor_store import Damaged, Store
from m4.training.engines import STATE_KINDS, Engine
from m4.training.optimizer import trainable

logger = logging.getLogger(__name__)

STATE_FILE = "state.json"


@dataclass
class Progress:
    """Where a run stands. The schedule and the random generators are functions of `step` and the seed."""

    step: int = 0
    # Steps that changed the weights.
    updates: int = 0
    # Global batches drawn, skipped ones included.
    batches: int = 0
    documents: int = 0
    skipped_records: int = 0
    nonfinite_in_a_row: int = 0
    # One for each lane.
    cursors: list[Any] = field(default_factory=list)
    # The resume_from_step and skip_batches that this line of checkpoints descends from.
    rollback: Any = None


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    frozen: Store
    progress: Progress
    # What a run must agree on to resume from here.
    identity: dict[str, Any]
    adapters: dict[str, dict[str, Any]]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Verifies the checkpoint's own files; every rank calls this."""
        store = Store.open(folder)
        store.verify()
        state = json.loads((folder / STATE_FILE).read_bytes())
        frozen_folder = folder.absolute().parent.parent / "frozen"
        try:
            frozen = Store.open(frozen_folder)
        except Damaged as error:
            raise UsageError(f"{folder} needs its run's frozen weights, but {error}") from error
        if frozen.identity != state["frozen"]:
            raise UsageError(f"{frozen_folder} holds the frozen weights of another run than {folder}'s.")
        return cls(store, frozen, Progress(**state["progress"]), state["identity"], state["adapters"])

    def weights(self, *, merge_adapters: bool = True) -> WeightFiles:
        """All of the model's, frozen and trained."""
        self.frozen.verify()
        both = {**self.frozen.tensors("weights").file_of, **self.store.tensors("weights").file_of}
        weights = WeightFiles(str(self.store.folder), both)
        return adapters.merged(weights, self.adapters) if merge_adapters else weights

    def restore(self, engine: Engine) -> None:
        tensors = {kind: self.store.tensors(kind) for kind in STATE_KINDS}
        engine.restore(lambda name, kind: tensors[kind].read(name), self.progress.updates)


def list_checkpoints(run_folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in (run_folder / "checkpoints").glob("step-*"))
    return {step: checkpoint_path(run_folder, step) for step in sorted(int(match[1]) for match in found if match)}


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / "checkpoints" / f"step-{step}"


def newest_checkpoint(run_folder: Path) -> Checkpoint | None:
    """The latest that is whole; None if the run has none at all."""
    folders = ranks.on_main(lambda: list_checkpoints(run_folder))
    for folder in reversed(folders.values()):
        try:
            return Checkpoint.open(folder)
        except Damaged as error:
            logger.warning("Passing over the damaged checkpoint %s: %s", folder.name, error)
    if folders:
        raise UsageError(f"Every checkpoint in {run_folder} is damaged. Restore one, or choose another output_dir.")
    return None


def save_frozen(run_folder: Path, model: VLOOMForCausalLM, processor: VLOOMProcessor) -> Store:
    """The config, the processor, and every weight that does not train."""

    def describe(folder: Path) -> None:
        model.config.architectures = [type(model).__name__]
        for part in (model.config, model.generation_config, processor):
            part.save_pretrained(folder)

    first_names = {id(weight): name for name, weight in reversed(model.state_dict(keep_vars=True).items())}
    fixed = {
        name: weight
        for name, weight in model.state_dict(keep_vars=True).items()
        if not weight.requires_grad and first_names[id(weight)] == name
    }
    with tensor_store.writing(run_folder / "frozen") as writer:
        writer.add_files(describe)
        writer.add_tensors(
            "weights", ((adapters.plain_name(name), zero.read(weight)) for name, weight in fixed.items())
        )
    return Store.open(run_folder / "frozen")


def save_checkpoint(
    run_folder: Path, model: VLOOMForCausalLM, engine: Engine, progress: Progress, identity: dict[str, Any], keep: int
) -> None:
    def describe(folder: Path) -> None:
        frozen = Store.open(run_folder / "frozen").identity
        state = {
            "frozen": frozen,
            "identity": identity,
            "adapters": adapters.merge_recipe(model),
            "progress": asdict(progress),
        }
        (folder / STATE_FILE).write_text(json.dumps(state))

    def prune() -> None:
        for folder in list(list_checkpoints(run_folder).values())[:-keep]:
            files.remove_folder(folder)

    with tensor_store.writing(checkpoint_path(run_folder, progress.step)) as writer:
        writer.add_files(describe)
        for kind in STATE_KINDS:
            writer.add_tensors(kind, ((name, engine.read(weight, kind)) for name, weight in trainable(model).items()))
    ranks.on_main(prune)
