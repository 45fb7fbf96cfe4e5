"""The order of a run that counts epochs: each slot has an even share of every epoch's records, and then ends."""

from dataclasses import dataclass
from functools import cached_property, partial

from m4.data.dataset import Shard
from m4.data.sampling.order import Address
from m4.data.sampling.shuffle import DealtStream, Shuffle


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

    def share(self, source: int, epoch: int, slot: int, slots: int) -> range:
        """A slot's places in an epoch's sequence. The odd ones go round the slots, so totals differ by one at most."""
        before = epoch * sum(self.totals) + sum(self.totals[:source])
        return range((slot - before) % slots, self.totals[source], slots)


class EvenStream(DealtStream):
    """One that stops at the end of each epoch, with no records `left`."""

    def __init__(
        self, shuffle: Shuffle, epochs: Epochs, source: int, slot: int, slots: int, cursor: list[int] | None
    ) -> None:
        self._share = partial(epochs.share, source, slot=slot, slots=slots)
        super().__init__(shuffle, self._share(0).start, slots, cursor)
        self.left = cursor[3] if cursor else len(self._share(0))

    @property
    def cursor(self) -> list[int]:
        return [*super().cursor, self.left]

    def next_epoch(self) -> None:
        self.epoch += 1
        self.window, self.position, self.left = 0, self._share(self.epoch).start, len(self._share(self.epoch))

    def __next__(self) -> tuple[Address, Shard]:
        self.left -= 1
        return super().__next__()
