"""The step loop."""

import logging
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from m4.data.collate import Batch, Collator
from m4.data.dataset import Dataset
from m4.data.lane import describe_skips
from m4.data.loader import Lanes, Loader
from m4.data.packing import Row
from m4.data.settings import source_names
from m4.distributed import ranks, zero
from m4.errors import UsageError
from m4.models.vloom import VLOOMForCausalLM
from m4.training.callbacks.display import Display
from m4.training.callbacks.trackers import Trackers
from m4.training.callbacks.validation import Validator
from m4.training.checkpoints.checkpoint import Progress, checkpoint_path, save_checkpoint
from m4.training.checkpoints.sharing import BackgroundPusher
from m4.training.config.settings import RunSettings
from m4.training.engines import Engine
from m4.training.feature_cache import open_cache
from m4.training.logs import RunLog
from m4.training.memory import peak_gib
from m4.training.optimizer import lr_factor
from m4.training.speed import FlopCounter, profiled
from m4.training.stopping import FINISHED, STOPPED, StopRequests
from m4.training.tally import Tally, losses_by_source, mean, over_ranks

logger = logging.getLogger(__name__)

# The share of bad records is not judged on fewer than this many.
FEWEST_RECORDS_JUDGED = 20
STEPS_BETWEEN_GATES = 10


@dataclass
class Trainer:
    run: RunSettings
    model: VLOOMForCausalLM
    engine: Engine
    device: torch.device
    collate: Collator
    datasets: list[Dataset]
    validation: list[Dataset]
    progress: Progress
    identity: dict[str, Any]
    # The FLOP/s of all ranks' devices.
    ceiling: float

    def __post_init__(self) -> None:
        self.folder = Path(self.run.train.output_dir)
        self.log = RunLog(self.folder, self.progress.step) if ranks.is_main() else None
        collate = replace(self.collate, sources=self.run.data.validation)
        self.validator = Validator(self.run, self.model, self.engine, self.device, collate, self.validation)
        self.cache = open_cache(self.model, self.run.train)
        self.flops = FlopCounter(self.model)

    def train(self, stop: StopRequests, pusher: BackgroundPusher | None = None) -> str:
        """Run to the last step or a stop, save, and say which it was."""
        settings, progress = self.run.train, self.progress
        with ExitStack() as stack:
            loader = stack.enter_context(closing(self._loader()))
            display = stack.enter_context(Display(progress.step, settings.steps)) if ranks.is_main() else None
            trackers = stack.enter_context(closing(Trackers(self.run, progress.step))) if ranks.is_main() else None
            while progress.step < settings.steps:
                upcoming = progress.step + 1
                with profiled(self.folder, upcoming) if upcoming in settings.profile_steps else nullcontext():
                    metrics = self._step(loader)
                last = progress.step == settings.steps
                if self.model.cross_attention and (last or progress.step % STEPS_BETWEEN_GATES == 1):
                    metrics["gates"] = self._gates()
                if self.validation and (last or _due(progress.step, settings.validate_every or settings.save_every)):
                    metrics |= self._validate()
                if self.log and display and trackers:
                    self.log.add_step(metrics)
                    trackers.log(metrics)
                    display.show(metrics)
                self._check_health()
                requests = set(ranks.gather(stop.pending(look_for_file=ranks.is_main()))) - {None}
                if last or requests or _due(progress.step, settings.save_every):
                    self._save(loader)
                    if pusher:
                        pusher.checkpoint_saved(checkpoint_path(self.folder, progress.step), progress.step, last=last)
                if requests and not last:
                    return STOPPED if STOPPED in requests else str(requests.pop())
        return FINISHED

    def _loader(self) -> Loader:
        lanes, cursors = self.run.train.global_batch_size, self.progress.cursors
        mine = {lane: cursors[lane] if cursors else None for lane in range(ranks.rank(), lanes, ranks.world_size())}
        workers = self.run.data.workers
        if workers is None:
            workers = 4 if self.device.type == "cuda" else 0
        return Loader(Lanes(self.datasets, self.collate.encoder, self.run.train.seed, lanes, mine), workers)

    def _next_rows(self, loader: Loader) -> list[Row]:
        while True:
            rows = next(loader)
            self.progress.batches += 1
            if not any(first <= self.progress.batches <= last for first, last in self.run.train.skip_batches):
                return rows

    def _step(self, loader: Loader) -> dict[str, Any]:
        settings, progress, sources = self.run.train, self.progress, len(self.datasets)
        started = time.perf_counter()
        progress.step += 1
        rows = self._next_rows(loader)
        batches = self.collate.micro_batches(rows, settings.micro_batch_size, settings.accumulation(ranks.world_size()))
        waited = time.perf_counter() - started
        tally = over_ranks(Tally.of(rows, sources))
        self._note_records(tally)

        # Seeded afresh, dropout needs no saved state to resume exactly.
        torch.manual_seed(
            int(np.random.SeedSequence([settings.seed, progress.step, ranks.rank()]).generate_state(1)[0])
        )
        shared = {"num_items_in_batch": tally.total("learned_tokens"), "z_loss": settings.z_loss}
        # Each source's cross-entropy, then the objective.
        sums = torch.zeros(sources + 1, dtype=torch.float64, device=self.device)
        for batch in batches:
            output = self.engine.accumulate(self._inputs(batch) | shared, last=batch is batches[-1])
            sums[:-1] += losses_by_source(output.token_losses, batch.sources, sources)
            sums[-1] += output.loss.detach()
        factor = lr_factor(settings, progress.step)
        norm = self.engine.update(factor)
        progress.updates += norm is not None
        progress.nonfinite_in_a_row = 0 if norm is not None else progress.nonfinite_in_a_row + 1

        positions = sum(batch.sources.numel() for batch in batches)
        hits = self.cache.take_hits() if self.cache else 0
        by_rank = np.array(ranks.gather([*sums.tolist(), positions, hits, peak_gib(self.device)]))
        *losses, objective, positions, hits, _ = by_rank.sum(axis=0)
        tokens, pictures, seconds = tally.total("tokens"), tally.total("images"), time.perf_counter() - started
        flops = self.flops.count(tokens, tally.total("learned_tokens"), pictures, pictures - hits)
        return {
            "step": progress.step,
            **tally.report(np.array(losses), source_names(self.run.data.train)),
            "objective": mean(objective, 1),
            "lr": settings.lr * factor,
            "grad_norm": norm,
            "batch": progress.batches,
            "padding_share": float(1 - tokens / positions),
            "data_seconds": waited,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": float(flops / seconds / self.ceiling),
            "peak_gib": float(by_rank[:, -1].max()),
        }

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        if self.cache is None or "pixel_values" not in batch.inputs:
            return batch.on(self.device)
        with self.engine.autocast():
            features = self.cache.features(batch.inputs.pop("pixel_values"), self.device)
        return batch.on(self.device) | {"vision_features": features}

    def _gates(self) -> dict[str, dict[str, float]]:
        """How far open each block's two gates are, by the layer that it stands before."""
        return {
            str(index * self.model.config.cross_layer_interval): {
                name: float(zero.read(block.get_parameter(alpha)).float().tanh().abs().mean())
                for name, alpha in (("attention", "alpha_cross_attn"), ("mlp", "alpha_dense"))
            }
            for index, block in enumerate(self.model.cross_attention)
        }

    def _note_records(self, tally: Tally) -> None:
        progress, allowed = self.progress, self.run.data.max_skipped_share
        progress.documents += tally.total("documents")
        progress.skipped_records += len(tally.skips)
        if self.log:
            self.log.add_skips(progress.step, tally.skips)
        seen = progress.documents + progress.skipped_records
        if tally.skips and progress.skipped_records > allowed * max(seen, FEWEST_RECORDS_JUDGED):
            raise UsageError(
                f"{progress.skipped_records} of {seen} records were bad, more than data.max_skipped_share={allowed}:"
                f"{describe_skips(tally.skips)}"
            )

    def _validate(self) -> dict[str, Any]:
        self.model.eval()
        (metrics, skips), samples = self.validator.validate(), self.validator.samples()
        self.model.train()
        if self.log:
            self.log.add_skips(self.progress.step, skips)
            self.log.add_samples(self.progress.step, samples)
        return metrics

    def _check_health(self) -> None:
        bad, step = self.progress.nonfinite_in_a_row, self.progress.step
        if bad > self.run.train.max_nonfinite_steps:
            raise UsageError(
                f"The loss or its gradient was not finite in the {bad} steps up to {step}; the weights are as before "
                "them. Lower train.lr, or go back with train.resume_from_step and train.skip_batches."
            )
        if bad:
            logger.warning("Step %d had a non-finite loss or gradient, and changed nothing.", step)

    def _save(self, loader: Loader) -> None:
        cursors = {lane: cursor for share in ranks.gather(loader.cursors) for lane, cursor in share.items()}
        self.progress.cursors = [cursors[lane] for lane in sorted(cursors)]
        keep = self.run.train.keep_checkpoints
        save_checkpoint(self.folder, self.model, self.engine, self.progress, self.identity, keep)


def _due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
