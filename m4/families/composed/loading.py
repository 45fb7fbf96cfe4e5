"""A composed model from a hub id, a saved model, a checkpoint or a run."""

from pathlib import Path
from typing import Any

from m4.checkpoints.checkpoint import Checkpoint
from m4.checkpoints.finding import CONFIG_FILE, find_checkpoint
from m4.hub.snapshot import resolved_once
from m4.models.idefics.reading import saved_weights
from m4.models.loading.saved import fill
from m4.models.loading.sources import Source, take_hub_options
from m4.models.loading.weights import WeightFiles
from m4.models.vloom import VLOOMForCausalLM


def model_from_checkpoint(checkpoint: Checkpoint, merge_adapters: bool = True, **options: Any) -> Any:
    config = checkpoint.store.folder if CONFIG_FILE in checkpoint.store.hashes else None
    model = VLOOMForCausalLM.from_pretrained(checkpoint.frozen.folder, is_resume=True, config=config, **options)
    fill(model, checkpoint.weights(merge_adapters=merge_adapters))
    return model


@resolved_once()
def load_model(source: str | Path, **options: Any) -> VLOOMForCausalLM:
    """From a hub id, a saved model, a checkpoint or a run's folder."""
    checkpoint = find_checkpoint(source, **take_hub_options(dict(options)))
    if checkpoint:
        return model_from_checkpoint(checkpoint, **options)
    return VLOOMForCausalLM.from_pretrained(source, **options)


def weights_at(source: str) -> WeightFiles:
    """The weights that `load_model` reads."""
    return checkpoint.weights() if (checkpoint := find_checkpoint(source)) else saved_weights(Source(source))
