"""Files and folders, on this machine or behind an fsspec URL."""

import glob
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from braceexpand import braceexpand

from m4.data.storage import remote
from m4.errors import UsageError, is_passing, some_of
from m4.urls import Url, guarded, joined, private_form, split_query


@dataclass(frozen=True, order=True)
class Place:
    """Only a string: a file system's connection must not cross into a worker process."""

    # A `Url` if it is remote.
    url: str
    _private: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", guarded(self.url))
        object.__setattr__(self, "_private", private_form(self.url))

    def __str__(self) -> str:
        return str(self.url)

    def __truediv__(self, name: str) -> "Place":
        """A folder's signature holds for what is in it."""
        if not self.is_remote:
            return Place(os.fspath(Path(self.url, name)))
        location, parameters = split_query(self._private)
        return Place(joined(f"{location.rstrip('/')}/{name}", parameters))

    @property
    def is_remote(self) -> bool:
        return isinstance(self.url, Url)

    @property
    def name(self) -> str:
        return PurePosixPath(self.url.location if isinstance(self.url, Url) else self.url).name

    @property
    def suffix(self) -> str:
        """In lower case, and without a `.gz` after it."""
        return PurePosixPath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def parent(self) -> "Place":
        if self.is_remote:
            # A file's signature is not for its neighbours.
            return Place(split_query(self._private)[0].rstrip("/").rpartition("/")[0])
        return self / ".." if self.name in ("", "..") else Place(os.fspath(Path(self.url).parent))

    def is_file(self) -> bool:
        try:
            return remote.facts(self.url).is_file if self.is_remote else Path(self.url).is_file()
        except OSError as error:
            # A record may give any text as a path.
            if self.is_remote and not isinstance(error, FileNotFoundError):
                raise
            _unless_passing(error)
            return False

    def is_dir(self) -> bool:
        with suppress(FileNotFoundError):
            return not remote.facts(self.url).is_file if self.is_remote else Path(self.url).is_dir()
        return False

    def open(self) -> IO[bytes]:
        """A remote file is fetched whole, into memory. `Content` is for those that may be large."""
        if not self.is_remote:
            return Path(self.url).open("rb")
        remote.download(self.url, file := io.BytesIO())
        file.seek(0)
        return file

    def read(self, end: int = -1) -> bytes:
        with self.open() as file:
            return file.read(end)

    def walk(self) -> list[str]:
        """The files below a folder, by their relative names, without hidden ones and archivers' litter."""
        return sorted(name for name in self._names() if not is_litter(name))

    def _names(self) -> Iterator[str]:
        if self.is_remote:
            yield from remote.names_below(self.url)
            return
        for folder, _, names in os.walk(self.url, onerror=_unless_passing, followlinks=True):
            prefix = Path(folder).relative_to(self.url).as_posix() + "/"
            yield from (prefix.removeprefix("./") + name for name in names)


def _unless_passing(error: OSError) -> None:
    if is_passing(error):
        raise error


def is_litter(name: str) -> bool:
    parts = [part for part in name.split("/") if part != "."]
    return any(part.startswith(".") or part in ("__MACOSX", "Thumbs.db", "desktop.ini") for part in parts)


def expand(pattern: str) -> list[Place]:
    """What a path, a glob or a brace pattern names. A brace pattern must be there in full."""
    pattern = private_form(pattern).removeprefix("file://")
    whole = Place(pattern if "://" in pattern else os.fspath(Path(pattern).expanduser()))
    if not (whole.is_remote and set("{*") & set(pattern)) and (whole.is_file() or whole.is_dir()):
        return [whole]
    try:
        alternatives = list(braceexpand(private_form(whole.url)))
    except ValueError:
        return []
    places, absent = [], []
    for alternative in alternatives:
        if glob.has_magic(split_query(alternative)[0] if whole.is_remote else alternative):
            places += sorted(place for place in _matches(alternative) if not is_litter(place.name))
        elif len(alternatives) > 1:
            places.append(Place(alternative))
            # Asking a server about thousands of shards would take minutes; a missing one fails when it is opened.
            if not whole.is_remote and not Path(alternative).exists():
                absent.append(alternative)
    if absent:
        raise UsageError(f"{pattern} names files that do not exist: {some_of(absent)}.")
    return places


def _matches(pattern: str) -> Iterator[Place]:
    if "://" not in pattern:
        return map(Place, glob.glob(pattern, recursive=True))  # noqa: PTH207 (the pattern may be absolute)
    return map(Place, remote.matches(pattern))
