"""One rank's rows, step after step, made in this process or in workers."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from m4.data.dataset import Dataset
from m4.data.encoding import DocumentEncoder
from m4.data.lane import Cursor, Lane
from m4.data.order import Address, shuffled
from m4.data.packing import Row
from m4.errors import UsageError

# For each lane, its row and its cursor after that row.
Step = dict[int, tuple[Row, Cursor]]


@dataclass
class Lanes(IterableDataset[Step | UsageError]):
    datasets: list[Dataset]
    encoder: DocumentEncoder
    seed: int
    total: int
    # The lanes to run, and where each starts.
    cursors: dict[int, Cursor | None]

    def __iter__(self) -> Iterator[Step | UsageError]:
        worker = get_worker_info()
        mine = list(self.cursors)[worker.id :: worker.num_workers] if worker else self.cursors
        try:
            lanes = {i: Lane(self.datasets, self.encoder, self.seed, i, self.total, self.cursors[i]) for i in mine}
            while True:
                yield {index: (lane.packer.next_row(), lane.cursor) for index, lane in lanes.items()}
        except UsageError as error:
            # Raised in a worker, it would arrive wrapped in a traceback.
            yield error


class Loader:
    def __init__(self, lanes: Lanes, workers: int) -> None:
        self.cursors = dict(lanes.cursors)
        self._workers = min(workers, len(self.cursors))
        self._shares: Any = iter(lanes)
        if self._workers:
            self._shares = iter(
                DataLoader(
                    lanes,
                    batch_size=None,
                    num_workers=self._workers,
                    collate_fn=_unchanged,
                    worker_init_fn=_leave_signals_to_the_trainer,
                    multiprocessing_context="fork",
                    generator=torch.Generator(),
                )
            )

    def __next__(self) -> list[Row]:
        step: Step = {}
        # Workers answer in turn, each with its lanes.
        for _ in range(max(1, self._workers)):
            share = next(self._shares)
            if isinstance(share, UsageError):
                raise share
            step |= share
        self.cursors = {index: cursor for index, (_, cursor) in step.items()}
        return [step[index][0] for index in sorted(step)]

    def close(self) -> None:
        if self._workers:
            self._shares._shutdown_workers()


def _unchanged(share: Any) -> Any:
    return share


def _leave_signals_to_the_trainer(_: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


def sample_records(dataset: Dataset, count: int, seed: int = 0) -> Iterator[Address]:
    """Up to `count` records, the same ones every time, from as few shards as hold them."""
    chance = np.random.default_rng(seed)
    for number in chance.permutation(dataset.num_shards).tolist():
        chosen = np.sort(shuffled(dataset.shard(number), chance)[:count]).tolist()
        yield from (Address(0, number, record) for record in chosen)
        count -= len(chosen)
        if not count:
            return
