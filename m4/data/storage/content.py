"""A file's bytes, and what is made from them, read a little at a time wherever they lie."""

import io
import os
import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from m4.data.storage import remote
from m4.data.storage.cache import Build, Cache
from m4.data.storage.places import Place
from m4.urls import Url

# What is made from a smaller file stays in memory.
SMALL_BYTES = 2**20


@dataclass(frozen=True)
class Content:
    """It holds no open file, so that it can cross into a worker and outlive its entry in the cache."""

    open: Callable[[], IO[bytes]]
    # It changes whenever the bytes may have.
    key: str
    cache: Cache

    @classmethod
    def of(cls, place: Place, cache: Cache) -> "Content":
        """A remote file is fetched when it is first read. It is the same one after its signature is renewed."""
        if place.is_remote:
            key = f"{Url(place.url).without_credentials()} {remote.facts(place.url).version}"
            return cls(partial(cache.open, key, partial(remote.download, place.url)), key, cache)
        status = (path := Path(place.url)).stat()
        return cls(place.open, f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", cache)

    @cached_property
    def size(self) -> int:
        with self.open() as file:
            return file.seek(0, os.SEEK_END)

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def derived(self, name: str, build: Build) -> "Content":
        """`name` says all that `build` depends on, beside these bytes."""
        key = f"{self.key} {name}"
        if self.size >= SMALL_BYTES:
            return Content(partial(self.cache.open, key, build), key, self.cache)
        build(made := io.BytesIO())
        return Content(partial(io.BytesIO, made.getvalue()), key, self.cache)


class Entries:
    """Strings of bytes by their number. They lie end to end, followed by where each ends and by their count."""

    def __init__(self, source: Content, name: str, make: Callable[[], Iterable[bytes]]) -> None:
        self._content = source.derived(name, partial(self._write, make))
        (self._count,) = struct.unpack("q", self._content.read(self._content.size - 8))
        self._table = self._content.size - 8 * (self._count + 2)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> bytes:
        if not 0 <= index < self._count:
            raise IndexError(index)
        with self._content.open() as file:
            file.seek(self._table + 8 * index)
            start, end = struct.unpack("qq", file.read(16))
            file.seek(start)
            return file.read(end - start)

    @staticmethod
    def _write(make: Callable[[], Iterable[bytes]], file: IO[bytes]) -> None:
        ends = array("q", [0])
        for entry in make():
            ends.append(ends[-1] + file.write(entry))
        ends.append(len(ends) - 1)
        file.write(ends)
