"""Using a checkpoint as a model: loading it, or writing it out as a folder for `from_pretrained`."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from m4 import files
from m4.code import own_name_of
from m4.hub.client import talking_about
from m4.hub.models import TRAINING_FILE, is_hub_id, public_name
from m4.models.idefics.reading import foreign_format, imported_weights
from m4.models.loading.saved import fill
from m4.models.loading.sources import Source, take_hub_options
from m4.models.loading.weights import INDEX_FILE, SINGLE_FILE, WeightFiles
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor
from m4.training.checkpoints.checkpoint import STATE_FILE, Checkpoint, newest_checkpoint
from m4.training.checkpoints.tensor_store import FILE_BYTES, MANIFEST
from m4.training.config.file import read_run
from m4.training.logs import METRICS_FILE, read_lines

CONFIG_FILE = "config.json"


def find_checkpoint(source: str | Path, **hub_options: Any) -> Checkpoint | None:
    """The checkpoint that a path names, or the latest of a run, here or on the hub. None for anything else."""
    path = _fetched_if_a_run(source, **hub_options)
    if (path / "checkpoints").is_dir():
        return newest_checkpoint(path)
    return Checkpoint.open(path) if (path / STATE_FILE).is_file() else None


def description_of(source: str) -> str | Path:
    """Where the config and the processor of a model, a checkpoint or a run are."""
    path = _fetched_if_a_run(source)
    if (path / STATE_FILE).is_file():
        return path.absolute().parent.parent / "frozen"
    return path / "frozen" if (path / "checkpoints").is_dir() else source


def _fetched_if_a_run(source: str | Path, **hub_options: Any) -> Path:
    """A pushed run that has not finished holds no model yet, and is read from the hub's cache."""
    name, remote = str(source), Source(str(source), hub_options)
    if is_hub_id(name) and not remote.file(CONFIG_FILE) and (manifest := remote.file(f"frozen/{MANIFEST}")):
        with talking_about(name):
            # The cache names a snapshot's folder after its commit.
            access = {key: hub_options[key] for key in ("cache_dir", "token", "local_files_only") if key in hub_options}
            return Path(snapshot_download(name, revision=manifest.parent.parent.name, **access))
    return Path(source)


def model_from_checkpoint(checkpoint: Checkpoint, merge_adapters: bool = True, **options: Any) -> Any:
    config = checkpoint.store.folder if CONFIG_FILE in checkpoint.store.hashes else None
    model = VLOOMForCausalLM.from_pretrained(checkpoint.frozen.folder, is_resume=True, config=config, **options)
    fill(model, checkpoint.weights(merge_adapters=merge_adapters))
    return model


def load_model(source: str | Path, **options: Any) -> VLOOMForCausalLM:
    """From a hub id, a saved model, a checkpoint or a run's folder."""
    checkpoint = find_checkpoint(source, **take_hub_options(dict(options)))
    return (
        model_from_checkpoint(checkpoint, **options)
        if checkpoint
        else VLOOMForCausalLM.from_pretrained(source, **options)
    )


def weights_at(source: str) -> WeightFiles:
    """The weights that `load_model` reads."""
    if checkpoint := find_checkpoint(source):
        return checkpoint.weights()
    saved = Source(source)
    foreign = foreign_format(saved)
    return imported_weights(saved, foreign) if foreign else WeightFiles.at(saved)


def load_for_inference(
    source: str | Path, max_tiles: int | None = None, trust_remote_code: bool = False, **options: Any
) -> tuple[Any, VLOOMProcessor]:
    """On a GPU if there is one; else in fp32, which a CPU runs faster than bf16."""
    on_gpu = torch.cuda.is_available()
    changes = {} if max_tiles is None else {"max_tiles_per_side": max_tiles}
    options = {"dtype": None if on_gpu else torch.float32, "trust_remote_code": trust_remote_code} | changes | options
    model = load_model(source, **options)
    if "device_map" not in options:
        model.to("cuda" if on_gpu else "cpu")
    return model, VLOOMProcessor.for_model(model)


def export_checkpoint(checkpoint: Checkpoint, out: Path, weights: WeightFiles | None = None) -> None:
    """No model is built: tensors go from file to file, at most one output file's worth at a time."""
    weights = weights or checkpoint.weights()
    partial = files.begin_folder(out)
    for file in _description(checkpoint):
        shutil.copyfile(file, partial / file.name)
    groups: list[list[str]] = [[]]
    total = size = 0
    for name in weights.file_of:
        nbytes = weights.read(name).nbytes
        if size and size + nbytes > FILE_BYTES:
            groups, size = [*groups, []], 0
        groups[-1].append(name)
        size, total = size + nbytes, total + nbytes
    file_of: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        filename = SINGLE_FILE if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file({name: weights.read(name) for name in group}, partial / filename, {"format": "pt"})
        file_of |= dict.fromkeys(group, filename)
    if len(groups) > 1:
        (partial / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": file_of}))
    write_summary(checkpoint, partial)
    files.publish_folder(out)


def _description(checkpoint: Checkpoint) -> list[Path]:
    """The files beside a model's weights. A checkpoint has the latest of a user's code, with a config that names it."""
    frozen, own = checkpoint.frozen, checkpoint.store
    found = {name: frozen.folder / name for name in frozen.hashes if not name.endswith((".safetensors", ".py"))}
    if CONFIG_FILE in own.hashes:
        code = json.loads((own.folder / CONFIG_FILE).read_bytes())["code_files"]
        found |= {name: own.folder / name for name in own.hashes if name in (CONFIG_FILE, *code)}
    return list(found.values())


def training_summary(run_folder: Path, step: int) -> dict[str, Any] | None:
    """For a model card. It names no path on this machine."""
    if not (run_folder / "config.yaml").is_file():
        return None
    run = read_run(run_folder / "config.yaml")
    lines = [line for line in read_lines(run_folder / METRICS_FILE) if line["step"] <= step]
    latest = {key: line[key] for line in lines for key in ("loss", "val_loss", "val_blind_gap") if line.get(key)}
    settings = run.train.model_dump(
        include={"global_batch_size", "epochs", "lr", "schedule", "weight_decay", "precision", "seed"},
        exclude_none=True,
    )
    described = run_folder / "frozen" / CONFIG_FILE
    return {
        "prompt_form": json.loads(described.read_bytes()).get("prompt_form") if described.is_file() else None,
        "data": [
            {"name": source.name or public_name(source.path), "weight": source.weight} for source in run.data.train
        ],
        "settings": {"seq_len": run.data.seq_len, "optimizer": own_name_of(run.train.optimizer), **settings},
        "metrics": {"steps": step, "tokens": sum(line["tokens"] for line in lines)}
        | {k: round(v, 4) for k, v in latest.items()},
    }


def write_summary(checkpoint: Checkpoint, folder: Path) -> None:
    if summary := training_summary(checkpoint.frozen.folder.parent, checkpoint.progress.step):
        (folder / TRAINING_FILE).write_text(json.dumps(summary, indent=1))
