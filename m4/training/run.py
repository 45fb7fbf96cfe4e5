"""A whole run, from its settings to `final/`."""

import logging
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from m4.data.collate import Collator
from m4.data.encoding import DocumentEncoder
from m4.data.readers import open_sources
from m4.distributed import launch, ranks, zero
from m4.errors import UsageError
from m4.models.loading.weights import load_weights
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor
from m4.training.adapters import add_lora
from m4.training.callbacks.trackers import check_trackers
from m4.training.checkpoints import run_folder
from m4.training.checkpoints.as_model import export_checkpoint, model_from_checkpoint
from m4.training.checkpoints.checkpoint import Checkpoint, Progress, checkpoint_path, save_frozen
from m4.training.checkpoints.sharing import BackgroundPusher
from m4.training.config.settings import RunSettings
from m4.training.engines import Engine
from m4.training.engines.replicated import ReplicatedEngine
from m4.training.engines.zero import ZeroEngine, zero_enabled
from m4.training.engines.zero_config import deepspeed_config
from m4.training.memory import give_freed_tensors_back
from m4.training.optimizer import trainable
from m4.training.speed import compile_layers, matmul_flops
from m4.training.start import dtype_for, first_model, loading_options
from m4.training.stopping import FINISHED, StopRequests
from m4.training.trainer import Trainer

logger = logging.getLogger(__name__)

SECONDS_FOR_LAST_PUSH = 20


def train(run: RunSettings) -> str:
    """Start or resume a run on this rank. Returns `finished`, `stopped` or `interrupted`."""
    settings, folder = run.train, Path(run.train.output_dir)
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequests(folder, settings.max_minutes))
        timeout = timedelta(minutes=settings.timeout_minutes)
        device = stack.enter_context(launch.joined(timeout, even_alone=settings.zero_stage > 0))
        if not ranks.is_main():
            logging.getLogger("m4").setLevel(logging.ERROR)
        dtype = dtype_for(settings.precision, device)
        if settings.zero_stage == 3 or settings.activation_checkpointing:
            give_freed_tensors_back(device)
        zero_config = None
        if settings.zero_stage:
            on_gpu = device.type == "cuda"
            zero_config = deepspeed_config(settings, ranks.world_size(), bf16=dtype == torch.bfloat16, on_gpu=on_gpu)
            stack.enter_context(zero_enabled(zero_config))
        stack.enter_context(run_folder.claimed(folder))
        ranks.on_main(lambda: stop.record(None))

        trainer = _assemble(run, device, dtype, zero_config)
        pusher = BackgroundPusher(run.hub, folder) if run.hub.repo and ranks.is_main() else None
        status = trainer.train(stop, pusher)
        if status == FINISHED:
            checkpoint = Checkpoint.open(checkpoint_path(folder, settings.steps))
            weights = checkpoint.weights()
            # The other ranks are done: an export of many gigabytes would outlast their patience.
            if ranks.is_main():
                export_checkpoint(checkpoint, folder / "final", weights)
            if pusher:
                pusher.model_saved(folder / "final")
            logger.info("Finished. The model is in %s.", folder / "final")
        else:
            logger.info("Saved at step %d. The same command resumes.", trainer.progress.step)
        if ranks.is_main():
            stop.record(status)
        if pusher:
            pusher.wait(None if status == FINISHED else SECONDS_FOR_LAST_PUSH)
        return status


def _assemble(
    run: RunSettings, device: torch.device, dtype: torch.dtype, zero_config: dict[str, Any] | None
) -> Trainer:
    # The data first: a wrong path should not wait for a large model to load.
    check_trackers(run)
    datasets, validation = open_sources(run.data)
    identity = ranks.on_main(lambda: run_folder.run_identity(run, datasets))
    checkpoint = run_folder.starting_point(run, identity)
    # Now, before writing the frozen weights keeps the processors busy.
    ceiling = sum(ranks.gather(matmul_flops(device, dtype)))
    if checkpoint:
        logger.info("Resuming from step %d.", checkpoint.progress.step)
        model = model_from_checkpoint(checkpoint, merge_adapters=False, **loading_options(run, dtype))
        processor, progress = VLOOMProcessor.for_model(model), checkpoint.progress
        identity = checkpoint.identity | {
            key: value for key, value in identity.items() if key not in checkpoint.identity
        }
    else:
        (model, processor), progress = first_model(run, dtype), Progress()
    if run.model.lora:
        add_lora(model, run.model.lora, run.train.seed)
        if checkpoint:
            load_weights(model, checkpoint.store.tensors("weights"), optional=frozenset(model.state_dict()))
    if not trainable(model):
        raise UsageError("Every part of the model is frozen, so there is nothing to train.")
    progress.rollback = run_folder.rollback_of(run)
    encoder, traits = DocumentEncoder(processor, run.data), model.traits
    collate = Collator(encoder, run.data, run.data.train, traits.isolates_documents, traits.attends_by_document)
    _announce(model, run)

    ranks.on_main(lambda: run_folder.prepare(run, progress.step))
    if checkpoint is None:
        save_frozen(Path(run.train.output_dir), model, processor)
    if run.train.activation_checkpointing:
        model.activation_checkpointing_enable()
    if run.train.compile:
        compile_layers(model)
    model.train()
    engine: Engine = (
        ZeroEngine(model, run.train, zero_config) if zero_config else ReplicatedEngine(model, run.train, device, dtype)
    )
    if checkpoint:
        checkpoint.restore(engine)
    return Trainer(run, model, engine, device, collate, datasets, validation, progress, identity, ceiling)


def _announce(model: VLOOMForCausalLM, run: RunSettings) -> None:
    trained, total = zero.full_size(trainable(model).values()), zero.full_size(model.parameters())
    logger.info("Training %s of %s parameters on %d rank(s).", f"{trained:,}", f"{total:,}", ranks.world_size())
    if run.data.packing and not model.traits.isolates_documents:
        logger.warning(
            "%s models cannot keep packed documents apart, so each runs in a padded row of its own.",
            model.config.text_config.model_type,
        )
