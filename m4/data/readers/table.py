"""A table is a file's raw records; a schema says what their fields mean."""

import gzip
import io
import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from m4.data.document import BadRecord
from m4.data.places import Place
from m4.data.settings import Limits, SourceSettings
from m4.errors import UsageError

logger = logging.getLogger(__name__)

Record = dict[str, Any]
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif", ".ppm", ".jp2")


@dataclass(frozen=True)
class Options:
    source: SourceSettings
    limits: Limits
    # The split to take where the data has several and the source names none.
    default_split: str = "train"
    # Whether the records are read for their prompts alone, and so need no answers.
    prompts: bool = False

    def choose_splits(self, place: Place, present: Collection[str]) -> list[str]:
        """The wanted split, under any of its names; or the only one, if the source names none."""
        if len(present) <= 1 and self.source.split is None:
            return list(present)
        wanted = self.source.split or self.default_split
        others = {"train": ("restval",), "validation": ("val", "valid", "dev"), "val": ("validation",)}
        chosen = [split for split in present if split in (wanted, *others.get(wanted, ()))]
        if not chosen:
            raise UsageError(f"{place} has no split {wanted!r}. Set the source's split to one of {list(present)}.")
        if self.source.split is None:
            logger.info("%s has the splits %s; using %s.", place, list(present), chosen)
        return chosen

    def check_size(self, size: int) -> None:
        if size > self.limits.max_record_bytes:
            raise BadRecord(f"It has {size} bytes, more than max_record_bytes={self.limits.max_record_bytes}.")


class UnreadableFile(UsageError):
    """Nothing in a file can be used."""


class Table(ABC):
    # Pictures' paths are relative to this file's folder.
    place: Place

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> Record:
        """Raises `BadRecord`."""

    @abstractmethod
    def origin(self, index: int) -> str: ...

    def blocks(self) -> list[int]:
        return [len(self)]

    def hold(self, index: int) -> object:
        return None

    def head(self, count: int = 20) -> Iterator[Record]:
        """The readable records among the first."""
        for index in range(min(count, len(self))):
            with suppress(BadRecord):
                yield self.record(index)


class Content:
    """A file's bytes, read in ranges. Those of a compressed file are held in memory, since it cannot seek."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.held: bytes | None = None
        if place.read(0, 2) == b"\x1f\x8b":
            try:
                self.held = gzip.decompress(place.read())
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise UnreadableFile(f"{place} cannot be decompressed: {error}") from error

    def open(self) -> IO[bytes]:
        return self.place.open() if self.held is None else io.BytesIO(self.held)

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        return self.place.read(start, end) if self.held is None else self.held[start:end]

    def size(self) -> int:
        return self.place.size() if self.held is None else len(self.held)


def decode(data: bytes, encoding: str = "utf-8") -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise BadRecord(
            f"It is not {encoding} text (byte 0x{data[error.start]:02x}). Save the file as UTF-8, or set the source's "
            "encoding, as in cp1252."
        ) from None
