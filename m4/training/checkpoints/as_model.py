"""Using a checkpoint as a model: loading it from here or from the hub."""

from pathlib import Path
from typing import Any

import torch

from m4.errors import UsageError
from m4.hub.models import is_hub_id
from m4.hub.snapshot import resolved_once
from m4.models.idefics.reading import foreign_format, imported_weights
from m4.models.loading.arguments import parse_dtype
from m4.models.loading.saved import fill
from m4.models.loading.sources import Source, take_hub_options
from m4.models.loading.weights import WeightFiles
from m4.models.stock.loading import holds_a_stock_model, load_stock
from m4.models.vloom import VLOOMForCausalLM
from m4.ownership import MANIFEST
from m4.processing.processor import VLOOMProcessor
from m4.processing.stock import load_stock_processor, stop_at_ends
from m4.training.checkpoints.checkpoint import STATE_FILE, Checkpoint, newest_checkpoint

CONFIG_FILE = "config.json"


def find_checkpoint(source: str | Path, **hub_options: Any) -> Checkpoint | None:
    """The checkpoint that a path names, or the latest of a run, here or on the hub. None for anything else."""
    path = fetched_if_a_run(source, **hub_options)
    if (path / "checkpoints").is_dir():
        return newest_checkpoint(path)
    return Checkpoint.open(path) if (path / STATE_FILE).is_file() else None


def description_of(source: str | Path, **hub_options: Any) -> str | Path:
    """Where the config and the processor of a model, a checkpoint or a run are."""
    path = fetched_if_a_run(source, **hub_options)
    if (path / STATE_FILE).is_file():
        return path.absolute().parent.parent / "frozen"
    return path / "frozen" if (path / "checkpoints").is_dir() else source


def fetched_if_a_run(source: str | Path, **hub_options: Any) -> Path:
    """A pushed run that has not finished holds no model yet, and is read from the hub's cache."""
    remote = Source(str(source), hub_options)
    if is_hub_id(remote.name) and not remote.file(CONFIG_FILE) and remote.file(f"frozen/{MANIFEST}"):
        return Path(remote.folder("*", "frozen/*", "checkpoints/*/*"))
    return Path(source)


def model_from_checkpoint(checkpoint: Checkpoint, merge_adapters: bool = True, **options: Any) -> Any:
    config = checkpoint.store.folder if CONFIG_FILE in checkpoint.store.hashes else None
    model = VLOOMForCausalLM.from_pretrained(checkpoint.frozen.folder, is_resume=True, config=config, **options)
    fill(model, checkpoint.weights(merge_adapters=merge_adapters))
    return model


@resolved_once()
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


@resolved_once()
def load_for_inference(
    source: str | Path, max_tiles: int | None = None, trust_remote_code: bool = False, **options: Any
) -> tuple[Any, Any]:
    """On a GPU if there is one; else in fp32, which a CPU runs faster than bf16."""
    on_gpu = torch.cuda.is_available()
    if stock := _stock_for_inference(source, None if on_gpu else torch.float32, options):
        if max_tiles:
            raise UsageError("--max-tiles is for composed models. A stock model's processor decides its tiles.")
        return stock[0].to("cuda" if on_gpu else "cpu"), stock[1]
    changes = {} if max_tiles is None else {"max_tiles_per_side": max_tiles}
    options = {"dtype": None if on_gpu else torch.float32, "trust_remote_code": trust_remote_code} | changes | options
    model = load_model(source, **options)
    if "device_map" not in options:
        model.to("cuda" if on_gpu else "cpu")
    return model, VLOOMProcessor.for_model(model)


def _stock_for_inference(
    source: str | Path, dtype: torch.dtype | None, options: dict[str, Any]
) -> tuple[Any, Any] | None:
    hub = take_hub_options(dict(options))
    place = description_of(source, **hub)
    # A run that imported its model has our config, so any other there was trained as it is.
    if not holds_a_stock_model(saved := Source(str(place), hub), even_importable=place != source):
        return None
    if others := options.keys() - hub.keys() - {"dtype"}:
        raise UsageError(f"{min(others)} is not for a stock model here. Load that with transformers' from_pretrained.")
    checkpoint = find_checkpoint(source, **hub)
    model = load_stock(saved, parse_dtype(options.get("dtype", dtype)), checkpoint.weights() if checkpoint else None)
    stop_at_ends(model, processor := load_stock_processor(saved))
    return model, processor
