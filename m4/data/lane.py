"""A lane makes one row of every step. Lanes are dealt to whatever ranks and workers exist, so those change nothing."""

from dataclasses import astuple
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from m4.data.dataset import Dataset, Shard, Skip
from m4.data.encoding import DocumentEncoder
from m4.data.order import Address, Stream
from m4.data.packing import Packer, Piece, Row
from m4.data.settings import DataSettings
from m4.errors import UsageError

Cursor = dict[str, Any]
MAX_SKIPS_FOR_A_ROW = 2000


def describe_skips(skips: list[Skip]) -> str:
    return "".join(f"\n  {skip.origin}: {skip.reason}" for skip in list(dict.fromkeys(skips))[:5])


class Lane:
    def __init__(
        self,
        datasets: list[Dataset],
        encoder: DocumentEncoder,
        seed: int,
        index: int,
        lanes: int,
        cursor: Cursor | None,
    ) -> None:
        assert isinstance(encoder.settings, DataSettings)
        self.seed = seed, index
        weights = np.cumsum([source.weight for source in encoder.settings.train])
        self.shares = weights / weights[-1]
        self.draws: int = cursor["draws"] if cursor else 0
        self.streams = [
            Stream(dataset, (seed, source), index, lanes, cursor["streams"][source] if cursor else None)
            for source, dataset in enumerate(datasets)
        ]
        self.packer = Packer(encoder, self._draw)
        for (source, *place), entries in groupby(cursor["pending"] if cursor else [], key=lambda entry: entry[:-1]):
            address, numbers = Address(*place), [entry[-1] for entry in entries]
            pieces = self._read(source, address, datasets[source].shard(address.shard), Row())
            self.packer.pending += [piece for piece in pieces if piece.number in numbers]

    @property
    def cursor(self) -> Cursor:
        """Enough to go on from here: where each stream stands, and which pieces wait to be packed."""
        return {
            "draws": self.draws,
            "streams": [stream.cursor for stream in self.streams],
            "pending": [[piece.source, *astuple(piece.address), piece.number] for piece in self.packer.pending],
        }

    def _draw(self, row: Row) -> list[Piece]:
        if len(row.skips) > MAX_SKIPS_FOR_A_ROW:
            raise UsageError(f"{len(row.skips)} records were bad before one row was full:{describe_skips(row.skips)}")
        source = 0
        if len(self.streams) > 1:
            source = int(np.searchsorted(self.shares, np.random.default_rng([*self.seed, self.draws]).random()))
        self.draws += 1
        return self._read(source, *next(self.streams[source]), row)

    def _read(self, source: int, address: Address, shard: Shard, row: Row) -> list[Piece]:
        return self.packer.pieces(
            partial(shard.read, address.record), source, address, shard.origin(address.record), row
        )
