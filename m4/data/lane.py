"""A lane makes one row of every step. Lanes are dealt to whatever ranks and workers exist, so those change nothing."""

from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from m4.data.augmentation import Augmentation
from m4.data.dataset import Dataset, Shard, Skip
from m4.data.document import Document
from m4.data.encoding import DocumentEncoder
from m4.data.epochs import Epochs, EvenStream
from m4.data.order import Address, Stream
from m4.data.packing import LOOKAHEAD, Packer, Piece, Row
from m4.data.settings import DataSettings
from m4.errors import UsageError

Cursor = dict[str, Any]
MAX_SKIPS_FOR_A_ROW = 2000


def describe_skips(skips: list[Skip]) -> str:
    return "".join(f"\n  {skip.origin}: {skip.reason}" for skip in list(dict.fromkeys(skips))[:5])


def records_done(cursor: Cursor) -> int:
    """Those that a lane has drawn, and of which no piece waits to be packed."""
    return cursor["draws"] - len({tuple(entry[:-1]) for entry in cursor["pending"]})


@dataclass(frozen=True)
class Feed:
    """All that decides which documents a run gets, and when."""

    datasets: list[Dataset]
    seed: int
    lanes: int
    # Without them, the sources go round for ever.
    epochs: Epochs | None = None
    augmentation: Augmentation | None = None


class Lane:
    def __init__(self, feed: Feed, encoder: DocumentEncoder, index: int, cursor: Cursor | None) -> None:
        assert isinstance(encoder.settings, DataSettings)
        self.feed, self.index = feed, index
        self.weights = [source.weight for source in encoder.settings.train]
        self.draws: int = cursor["draws"] if cursor else 0
        self.streams: list[Any] = []
        for source, dataset in enumerate(feed.datasets):
            start = cursor["streams"][source] if cursor else None
            self.streams.append(
                EvenStream(dataset, feed.epochs, feed.seed, source, index, feed.lanes, start)
                if feed.epochs
                else Stream(dataset, (feed.seed, source), index, feed.lanes, start)
            )
        self.packer = Packer(encoder, self._draw)
        for (source, *place), entries in groupby(cursor["pending"] if cursor else [], key=lambda entry: entry[:-1]):
            address, numbers = Address(*place), [entry[-1] for entry in entries]
            pieces = self._read(source, address, feed.datasets[source].shard(address.shard), Row())
            self.packer.pending += [piece for piece in pieces if piece.number in numbers]

    @property
    def cursor(self) -> Cursor:
        """Enough to go on from here: where each stream stands, and which pieces wait to be packed."""
        return {
            "draws": self.draws,
            "streams": [stream.cursor for stream in self.streams],
            "pending": [[piece.source, *astuple(piece.address), piece.number] for piece in self.packer.pending],
        }

    def next_row(self) -> Row:
        """Empty once the epochs are over."""
        row, epochs = self.packer.next_row(), self.feed.epochs
        if epochs and epochs.records // self.feed.lanes - self.draws < LOOKAHEAD:
            # Or bad records at the very end would be a step of their own, with nothing to learn.
            self.packer.skip_to_a_good_piece(row)
        return row

    def _draw(self, row: Row) -> list[Piece] | None:
        if len(row.skips) > MAX_SKIPS_FOR_A_ROW:
            raise UsageError(f"{len(row.skips)} records were bad before one row was full:{describe_skips(row.skips)}")
        weights = np.cumsum(self._records_left(self.feed.epochs) if self.feed.epochs else self.weights)
        if not weights[-1]:
            return None
        source = 0
        if len(self.streams) > 1:
            chance = np.random.default_rng([self.feed.seed, self.index, self.draws])
            source = int(np.searchsorted(weights / weights[-1], chance.random(), side="right"))
        self.draws += 1
        address, shard = next(self.streams[source])
        return self._read(source, address, shard, row)

    def _records_left(self, epochs: Epochs) -> list[int]:
        """Of each source, in the first epoch that has any."""
        while not any(stream.left for stream in self.streams) and self.streams[0].epoch + 1 < epochs.count:
            for stream in self.streams:
                stream.next_epoch()
        return [stream.left for stream in self.streams]

    def _read(self, source: int, address: Address, shard: Shard, row: Row) -> list[Piece]:
        def read() -> Document:
            document, augmentation = shard.read(address.record), self.feed.augmentation
            return augmentation(document, source, address) if augmentation else document

        return self.packer.pieces(read, source, address, shard.origin(address.record), row)
