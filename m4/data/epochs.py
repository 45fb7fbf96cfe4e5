"""The order of a run that counts epochs: each lane has an even share of every epoch's records, and then ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from m4.data.dataset import Dataset, Shard
from m4.data.order import STRIPES_PER_LANE, Address, shuffled
from m4.distributed import ranks


def count_records(datasets: Sequence[Dataset]) -> list[list[int]]:
    """The size of each source's shards. Every rank calls this, and opens a share of them."""
    shards = [(dataset, number) for dataset in datasets for number in range(dataset.num_shards)]
    mine = shards[ranks.rank() :: ranks.world_size()]
    shares = ranks.on_each(lambda: [len(dataset.shard(number)) for dataset, number in mine])
    sizes = iter(ranks.interleaved(shares))
    return [[next(sizes) for _ in range(dataset.num_shards)] for dataset in datasets]


@dataclass(frozen=True)
class Epochs:
    """An epoch is every record of every source, once."""

    count: int
    # The records in each shard of each source.
    sizes: list[list[int]]

    @cached_property
    def totals(self) -> list[int]:
        return [sum(shards) for shards in self.sizes]

    @property
    def records(self) -> int:
        return self.count * sum(self.totals)

    def shares(self, source: int, epoch: int, lanes: int) -> np.ndarray:
        """How many records each lane gets. The odd ones go round the lanes, so that totals differ by one at most."""
        total, first = self.totals[source], epoch * sum(self.totals) + sum(self.totals[:source])
        return total // lanes + ((np.arange(lanes) - first) % lanes < total % lanes)


class EvenStream:
    """One lane's share of a source. An epoch lays the shuffled shards end to end, and cuts that into stripes."""

    def __init__(
        self, dataset: Dataset, epochs: Epochs, seed: int, source: int, lane: int, lanes: int, cursor: list[int] | None
    ) -> None:
        self.dataset, self.epochs, self.seed, self.source = dataset, epochs, seed, source
        self.lane, self.lanes = lane, lanes
        self._held: object = None
        self._begin(*cursor or (0, 0))

    @property
    def cursor(self) -> list[int]:
        return [self.epoch, self.offset]

    @property
    def left(self) -> int:
        """In this epoch."""
        return int(self._ends[-1]) - self.offset

    def next_epoch(self) -> None:
        self._begin(self.epoch + 1, 0)

    def _begin(self, epoch: int, offset: int) -> None:
        self.epoch, self.offset = epoch, offset
        # What the current stripe has left in the current shard.
        self._records = np.zeros(0, dtype=int)
        sizes = np.array(self.epochs.sizes[self.source])
        self._shards = self._chance(0, 0).permutation(len(sizes))
        self._shard_ends = sizes[self._shards].cumsum()
        shares = self.epochs.shares(self.source, epoch, self.lanes)
        # (stripes, lanes), in the order in which they lie.
        lengths = np.diff(np.arange(STRIPES_PER_LANE + 1)[:, None] * shares // STRIPES_PER_LANE, axis=0)
        order = self._chance(2, self.lane).permutation(STRIPES_PER_LANE)
        # Where this lane's stripes end: among all records, and among its own.
        self._stripe_ends = lengths.cumsum().reshape(lengths.shape)[order, self.lane]
        self._ends = lengths[order, self.lane].cumsum()

    def __next__(self) -> tuple[Address, Shard]:
        stripe = int(np.searchsorted(self._ends, self.offset, side="right"))
        place, end = self._stripe_ends[stripe] - (self._ends[stripe] - self.offset), self._stripe_ends[stripe]
        if not len(self._records):
            index = int(np.searchsorted(self._shard_ends, place, side="right"))
            self._number = int(self._shards[index])
            self._shard = self.dataset.shard(self._number)
            first = self._shard_ends[index] - len(self._shard)
            self._records = shuffled(self._shard, self._chance(1, self._number))[place - first : end - first].copy()
        record, self._records = int(self._records[0]), self._records[1:]
        self.offset += 1
        self._held = self._shard.hold(record)
        return Address(self.epoch, self._number, record), self._shard

    def _chance(self, purpose: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.source, self.epoch, purpose, index])
