"""The step loop. What else happens in a run is a callback's business."""

import math
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from m4.code import files_of, write_files
from m4.data.collate import Batch
from m4.data.lane import Feed, records_done
from m4.data.loader import Lanes, Loader
from m4.data.settings import source_names
from m4.data.tally import Tally, mean
from m4.distributed import ranks
from m4.distributed.devices import send_ahead
from m4.training.callbacks import Callback, by_name
from m4.training.checkpoints.checkpoint import Extras, Progress, checkpoint_path, save_checkpoint
from m4.training.config.settings import RunSettings
from m4.training.engines import Engine
from m4.training.families import Family
from m4.training.memory import peak_gib
from m4.training.scalars import Scalars
from m4.training.schedule import Schedule
from m4.training.status import FINISHED, INTERRUPTED, STOPPED

# Where ranks ask for different ends, the later one here wins.
_ENDS = (None, INTERRUPTED, STOPPED)


@dataclass
class Trainer:
    """Callbacks get it as `run`."""

    settings: RunSettings
    family: Family
    engine: Engine
    device: torch.device
    feed: Feed
    callbacks: list[Callback]
    progress: Progress
    identity: dict[str, Any]
    # The FLOP/s of all ranks' devices.
    ceiling: float

    def __post_init__(self) -> None:
        self.model, self.folder = self.family.model, Path(self.settings.train.output_dir)
        # Of the latest step, over all ranks.
        self.tally = Tally.empty(len(self.feed.datasets))
        self.schedule = Schedule(self.settings.train, self.feed.epochs, self.progress)
        self._end, self._saves, self._finishes_early = 0, False, False
        # Read now, so that checkpoints hold the code that runs, even if its files are edited meanwhile.
        self._code_files = files_of(self.settings.named_code())

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def processor(self) -> Any:
        return self.family.predictor(self.device).encoder.processor

    @property
    def is_main(self) -> bool:
        return ranks.is_main()

    @property
    def is_last_step(self) -> bool:
        return self._finishes_early or self.schedule.is_over

    @property
    def is_validation_step(self) -> bool:
        return self.is_last_step or self.is_due(self.settings.train.validate_every or self.settings.train.save_every)

    def is_due(self, interval: int) -> bool:
        return interval > 0 and self.step % interval == 0

    def save(self) -> None:
        """Write a checkpoint after this step. It is enough that one rank asks."""
        self._saves = True

    def stop(self, status: str = STOPPED) -> None:
        """Save after this step, and end. It is enough that one rank asks."""
        self._end = max(self._end, _ENDS.index(status))

    def finish(self) -> None:
        """Make this step the last. Every rank must ask."""
        self._finishes_early = True

    def train(self) -> str:
        """Run to the last step or a stop, save, and say which it was."""
        with closing(self._loader()) as loader:
            while not self.is_last_step:
                self.progress.step += 1
                for callback in self.callbacks:
                    callback.before_step(self)
                metrics = self._step(loader)
                for callback in self.callbacks:
                    callback.on_step(self, metrics)
                ending, saves = ranks.highest([self._end, self._saves])
                end, self._saves = _ENDS[ending], False
                if self.is_last_step or end or saves or self.is_due(self.settings.train.save_every):
                    self._save(loader)
                if end and not self.is_last_step:
                    return end
        return FINISHED

    def _step(self, loader: Loader) -> dict[str, Any]:
        settings, started = self.settings.train, time.perf_counter()
        batches = self._next_batches(loader)
        waited = time.perf_counter() - started
        if self.feed.epochs:
            used = sum(records_done(cursor) for cursor in loader.cursors.values() if cursor)
            self.progress.records = int(ranks.summed([used])[0])
        mine = sum((batch.tally for batch in batches), Tally.empty(len(self.feed.datasets)))
        tally = self.tally = mine.over_ranks()

        scalars = Scalars()
        sums = self._accumulate(batches, tally.total("learned_tokens"), scalars)
        factor = self.schedule.factor()
        # An optimiser that draws random numbers must draw the same ones on every rank.
        self._seed()
        results = torch.cat([sums, self.engine.update(factor).double().view(1)])
        if self.device.type == "cuda" and not self.is_last_step:
            asked = time.perf_counter()
            loader.look_ahead()
            # While the GPU has work left, nothing waits for the data.
            waited += time.perf_counter() - asked if torch.cuda.current_stream().query() else 0
        # The step's one wait for the device.
        *own, norm = results.tolist()

        self._note(tally, updated=math.isfinite(norm))
        *losses, objective, flops = ranks.summed([*own, self.family.flops(mine)])
        (peak,) = ranks.highest([peak_gib(self.device)])
        tokens, seconds = tally.total("tokens"), time.perf_counter() - started
        metrics = {
            "step": self.step,
            **tally.report(np.array(losses), source_names(self.settings.data.train)),
            "objective": mean(objective, 1),
            "lr": settings.lr * factor,
            **{f"{group['part']}_lr": group["lr"] for group in self.engine.optimizer.param_groups},
            "grad_norm": norm if math.isfinite(norm) else None,
            **({"epoch": self.progress.records / sum(self.feed.epochs.totals)} if self.feed.epochs else {}),
            "batch": self.progress.batches,
            "padding_share": 1 - tokens / tally.positions,
            "data_seconds": waited,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": float(flops / seconds / self.ceiling),
            "peak_gib": float(peak),
        }
        return metrics | scalars.means(metrics)

    def _accumulate(self, batches: list[Batch], learned_tokens: int, scalars: Scalars) -> torch.Tensor:
        """Returns each source's summed cross-entropy and then the objective, on the device."""
        if not self.model.training:
            # A callback has evaluated it.
            self.model.train()
        # Seeded afresh, dropout needs no saved state to resume exactly.
        self._seed(ranks.rank())
        sums = torch.zeros(len(self.feed.datasets) + 1, dtype=torch.float64, device=self.device)
        for number, batch in enumerate(send_ahead(batches, self.device), 1):
            loss_of = partial(self.family.loss, batch=batch, learned_tokens=learned_tokens)
            losses = self.engine.accumulate(loss_of, last=number == len(batches))
            sums += torch.cat([batch.losses_by_source(losses.by_token), losses.objective.detach().double().view(1)])
            scalars.add(losses, batch)
        return sums

    def _seed(self, *key: int) -> None:
        seeds = np.random.SeedSequence([self.settings.train.seed, self.step, *key], spawn_key=() if key else (0,))
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def _note(self, tally: Tally, *, updated: bool) -> None:
        progress = self.progress
        progress.documents += tally.total("documents")
        progress.skipped_records += tally.skipped
        progress.updates += updated
        progress.nonfinite_in_a_row = 0 if updated else progress.nonfinite_in_a_row + 1

    def _loader(self) -> Loader:
        settings, cursors, on_gpu = self.settings.train, self.progress.cursors, self.device.type == "cuda"
        groups = settings.micro_batches(ranks.rank(), ranks.world_size(), fixed=self.family.has_own_code)
        starts = {lane: cursors[lane] if cursors else None for group in groups for lane in group}
        lanes = Lanes(self.feed, self.family.collator(self.settings.data.train), starts, groups)
        workers = self.settings.data.workers
        return Loader(lanes, (4 if on_gpu else 0) if workers is None else workers, pinned=on_gpu)

    def _next_batches(self, loader: Loader) -> list[Batch]:
        while True:
            batches = next(loader)
            self.progress.batches += 1
            if not any(first <= self.progress.batches <= last for first, last in self.settings.train.skip_batches):
                return batches

    def _save(self, loader: Loader) -> None:
        cursors = {lane: cursor for share in ranks.gather_on_main(loader.cursors) for lane, cursor in share.items()}
        self.progress.cursors = [cursors[lane] for lane in sorted(cursors)]
        states = {name: callback.state_dict() for name, callback in by_name(self.callbacks).items()}
        notes = {
            "identity": self.identity,
            "callbacks": {name: state for name, state in states.items() if state is not None},
            "code": {key: code.portable for key, code in self.settings.named_code().items() if code.files},
        }

        def write_code(folder: Path) -> None:
            write_files(self._code_files, folder)
            self.family.describe_code(folder)

        extras = Extras(notes, write_code, self.family.changing_state())
        save_checkpoint(
            self.folder, self.model, self.engine, self.progress, extras, self.settings.train.keep_checkpoints
        )
        for callback in self.callbacks:
            callback.on_save(self, checkpoint_path(self.folder, self.step))
