"""A whole run, from its settings to `final/`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch

from m4.code import files_of
from m4.data.dataset import Dataset
from m4.data.readers import open_sources
from m4.distributed import launch, ranks
from m4.distributed.devices import exact_convolutions, send, without_planned_attention
from m4.models.attention import kernel
from m4.training.callbacks import Callback, by_name
from m4.training.callbacks.best import Best, check_watched_metric
from m4.training.callbacks.display import Display
from m4.training.callbacks.health import Health
from m4.training.callbacks.log import RunLog
from m4.training.callbacks.named import check_state, users_callbacks
from m4.training.callbacks.profiler import Profiler
from m4.training.callbacks.pusher import BackgroundPusher
from m4.training.callbacks.stopping import StopRequests
from m4.training.callbacks.task_score import TaskScore
from m4.training.callbacks.trackers import Trackers, check_trackers
from m4.training.callbacks.validation import Validator
from m4.training.checkpoints import run_folder
from m4.training.checkpoints.as_model import export_checkpoint
from m4.training.checkpoints.checkpoint import Checkpoint, Progress, checkpoint_path, save_frozen
from m4.training.config.settings import RunSettings
from m4.training.engines import Engine
from m4.training.engines.replicated import ReplicatedEngine
from m4.training.engines.zero import ZeroEngine, zero_enabled
from m4.training.engines.zero_config import deepspeed_config
from m4.training.families import Family, FamilyBuilder
from m4.training.families.choice import build_family
from m4.training.feed import open_feed, prompt_form
from m4.training.memory import freed_tensors_given_back
from m4.training.optimizer import make_optimizer, trainable
from m4.training.optimizer.trial import OptimizerTraits, try_optimizer
from m4.training.precision import dtype_for, unrounded
from m4.training.process import process_restored
from m4.training.speed import compile_blocks, matmul_flops
from m4.training.status import FINISHED
from m4.training.summary import announce
from m4.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(run: RunSettings, callbacks: Sequence[Callback] = (), build: FamilyBuilder = build_family) -> str:
    """Start or resume a run on this rank. Returns `finished`, `stopped` or `interrupted`."""
    settings, folder = run.train, Path(run.train.output_dir)
    with ExitStack() as stack:
        stack.enter_context(process_restored())
        stop = stack.enter_context(StopRequests(folder, settings.max_minutes))
        timeout = timedelta(minutes=settings.timeout_minutes)
        device = stack.enter_context(launch.joined(timeout, even_alone=settings.zero_stage > 0))
        if not ranks.is_main():
            logging.getLogger("m4").setLevel(logging.ERROR)
        dtype = dtype_for(settings.precision, device)
        if settings.zero_stage == 3 or settings.activation_checkpointing:
            stack.enter_context(freed_tensors_given_back(device))
        stack.enter_context(without_planned_attention())
        stack.enter_context(exact_convolutions())
        kernel.check(device)
        zero_config = None
        if settings.zero_stage:
            on_gpu = device.type == "cuda"
            zero_config = deepspeed_config(settings, ranks.world_size(), bf16=dtype == torch.bfloat16, on_gpu=on_gpu)
            stack.enter_context(zero_enabled(zero_config))
        stack.enter_context(run_folder.claimed(folder))
        ranks.on_main(lambda: stop.record(None))

        trainer = _assemble(run, build, callbacks, stop, device, dtype, zero_config)
        stack.callback(trainer.engine.close)
        for callback in trainer.callbacks:
            callback.on_start(trainer)
            stack.callback(callback.close)
            check_state(callback)
        status = trainer.train()
        if status == FINISHED:
            _write_final(folder, trainer.step)
        else:
            logger.info("Saved at step %d. The same command resumes.", trainer.step)
        for callback in trainer.callbacks:
            callback.on_end(trainer, status)
        return status


def _assemble(
    run: RunSettings,
    build: FamilyBuilder,
    extras: Sequence[Callback],
    stop: StopRequests,
    device: torch.device,
    dtype: torch.dtype,
    zero_config: dict[str, Any] | None,
) -> Trainer:
    # The data first: a wrong path should not wait for a large model to load.
    check_trackers(run)
    files_of(run.named_code())
    traits, extras = try_optimizer(run.train, device), users_callbacks(run.train, extras)
    check_watched_metric(run, has_own_metrics=bool(extras or run.model.architecture or run.trusted))
    datasets, validation = open_sources(run.data)
    identity = ranks.on_main(lambda: run_folder.run_identity(run, datasets))
    checkpoint = run_folder.starting_point(run, identity)
    # Now, before writing the frozen weights keeps the processors busy.
    ceiling = float(ranks.summed([matmul_flops(device, dtype)])[0])
    if checkpoint:
        logger.info("Resuming from step %d.", checkpoint.progress.step)
        identity |= checkpoint.identity
    progress = checkpoint.progress if checkpoint else Progress()
    feed = open_feed(run, datasets, progress.shard_sizes)
    progress.rollback, progress.shard_sizes = run_folder.rollback_of(run), feed.epochs.sizes if feed.epochs else None
    family = build(run, dtype, checkpoint)
    announce(family, run.train)

    ranks.on_main(lambda: run_folder.prepare(run, progress.step))
    originals = family.original_weights if dtype == torch.bfloat16 else None
    if checkpoint is None:
        describe = partial(family.describe, prompt_form=prompt_form(run, feed))
        save_frozen(Path(run.train.output_dir), family.model, describe, originals)
    engine = _engine(run, family, device, dtype, zero_config, traits)
    callbacks = _callbacks(run, progress.step, validation, family.callbacks(), extras, stop)
    if checkpoint:
        checkpoint.restore(family.model, engine)
        for name, callback in by_name(callbacks).items():
            if name in checkpoint.callbacks:
                callback.load_state_dict(checkpoint.callbacks[name])
    elif originals:
        trained = trainable(family.model)
        for name, value in unrounded(trained, originals):
            engine.write(trained[name], value)
    if run.train.compile:
        compile_blocks(family.blocks())
    return Trainer(run, family, engine, device, feed, callbacks, progress, identity, ceiling)


def _engine(
    run: RunSettings,
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    zero_config: dict[str, Any] | None,
    traits: OptimizerTraits,
) -> Engine:
    model = family.model.train()
    optimizer = make_optimizer(model, family.part_of, run.train)
    if zero_config:
        return ZeroEngine(model, optimizer, zero_config, traits.elementwise)
    engine = ReplicatedEngine(model, optimizer, run.train.max_grad_norm, device, dtype)
    if ranks.world_size() > 1:
        blank = send(family.collator(run.data.train)([]), device)
        engine.replicate(None if family.has_own_code else partial(family.loss, batch=blank, learned_tokens=1))
    return engine


def _callbacks(
    run: RunSettings,
    step: int,
    validation: list[Dataset],
    own: list[Callback],
    extras: Sequence[Callback],
    stop: StopRequests,
) -> list[Callback]:
    """Those that add to the metrics come before those that write them, and those that may end the run come last."""
    folder, main = Path(run.train.output_dir), ranks.is_main()
    log = RunLog(folder, step) if main else None
    callbacks = [
        Profiler() if main else None,
        *own,
        Validator(validation, log) if validation else None,
        TaskScore(validation) if run.train.validation_task else None,
        *extras,
        Best(run) if run.train.keep_best or run.train.patience else None,
        log,
        Trackers() if main and run.train.trackers else None,
        Display() if main else None,
        Health(),
        stop,
        BackgroundPusher(run.hub, folder) if main and run.hub.repo else None,
    ]
    return [callback for callback in callbacks if callback is not None]


def _write_final(folder: Path, step: int) -> None:
    checkpoint = Checkpoint.open(checkpoint_path(folder, step))
    weights = checkpoint.weights()
    # The other ranks are done: an export of many gigabytes would outlast their patience.
    if ranks.is_main():
        export_checkpoint(checkpoint, folder / "final", weights)
    logger.info("Finished. The model is in %s.", folder / "final")
