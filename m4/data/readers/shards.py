"""Shards made of a table and a schema, of a file that cannot be read, or of a user's documents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from m4.data.dataset import Shard
from m4.data.document import BadRecord, Document
from m4.data.readers.fields import PictureFinder
from m4.data.readers.schemas import Fields
from m4.data.readers.table import Table


@dataclass(eq=False)
class RecordShard(Shard):
    table: Table
    schema: Callable[[Fields], Document]
    columns: dict[str, str]
    finder: PictureFinder

    def __len__(self) -> int:
        return len(self.table)

    def read(self, index: int) -> Document:
        return self.schema(Fields(self.table.record(index), self.columns, self.finder))

    def origin(self, index: int) -> str:
        return self.table.origin(index)

    def blocks(self) -> list[int]:
        return self.table.blocks()

    def hold(self, index: int) -> object:
        return self.table.hold(index)


@dataclass(eq=False)
class UnreadableShard(Shard):
    """One bad record, standing for a whole file."""

    name: str
    reason: str

    def __len__(self) -> int:
        return 1

    def read(self, index: int) -> Document:
        raise BadRecord(f"The whole file is skipped. {self.reason}")

    def origin(self, index: int) -> str:
        return self.name


@dataclass(eq=False)
class ListShard(Shard):
    name: str
    documents: Sequence[Document]

    def __len__(self) -> int:
        return len(self.documents)

    def read(self, index: int) -> Document:
        return self.documents[index]

    def origin(self, index: int) -> str:
        return f"{self.name}: document {index + 1}"
