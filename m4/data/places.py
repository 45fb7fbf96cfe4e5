"""Files and folders, on this machine or behind an fsspec URL."""

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
from braceexpand import braceexpand

from m4.errors import UsageError, is_passing, some_of

SAMPLED_FILES = 16
SAMPLED_BYTES = 2**18


@dataclass(frozen=True, order=True)
class Place:
    """Only a string: a file system's connection must not cross into a worker process."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Place":
        return Place(f"{self.url.rstrip('/')}/{name}" if self.is_remote else os.fspath(Path(self.url, name)))

    @property
    def is_remote(self) -> bool:
        return "://" in self.url

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    @property
    def suffix(self) -> str:
        """In lower case, and without a `.gz` after it."""
        return PurePosixPath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def parent(self) -> "Place":
        if self.is_remote:
            return Place(self.url.rstrip("/").rpartition("/")[0])
        return self / ".." if self.name in ("", "..") else Place(os.fspath(Path(self.url).parent))

    def is_file(self) -> bool:
        if self.is_remote:
            return self._call("isfile")
        try:
            return Path(self.url).is_file()
        except OSError as error:
            # A record may give any text as a path.
            _unless_passing(error)
            return False

    def is_dir(self) -> bool:
        return not self.is_file() and self._call("isdir") if self.is_remote else Path(self.url).is_dir()

    def size(self) -> int:
        return self._call("size") if self.is_remote else Path(self.url).stat().st_size

    def open(self) -> IO[bytes]:
        return self._call("open", "rb") if self.is_remote else Path(self.url).open("rb")

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        if self.is_remote:
            return self._call("cat_file", start=start, end=end) if end != start else b""
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def walk(self) -> list[str]:
        """The files below a folder, by their relative names, without hidden ones and archivers' litter."""
        return sorted(name for name in self._names() if not is_litter(name))

    def _names(self) -> Iterator[str]:
        if self.is_remote:
            system, root = fsspec.url_to_fs(self.url)
            yield from (path.removeprefix(root).lstrip("/") for path in system.find(root))
            return
        for folder, _, names in os.walk(self.url, onerror=_unless_passing, followlinks=True):
            prefix = Path(folder).relative_to(self.url).as_posix() + "/"
            yield from (prefix.removeprefix("./") + name for name in names)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            system, path = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot open {self.url}: {error}") from error
        return getattr(system, method)(path, *args, **kwargs)


def _unless_passing(error: OSError) -> None:
    if is_passing(error):
        raise error


def is_litter(name: str) -> bool:
    parts = [part for part in name.split("/") if part != "."]
    return any(part.startswith(".") or part in ("__MACOSX", "Thumbs.db", "desktop.ini") for part in parts)


def expand(pattern: str) -> list[Place]:
    """What a path, a glob or a brace pattern names. A brace pattern must be there in full."""
    pattern = pattern.removeprefix("file://")
    whole = Place(pattern if "://" in pattern else os.fspath(Path(pattern).expanduser()))
    if not (whole.is_remote and set("{*") & set(pattern)) and (whole.is_file() or whole.is_dir()):
        return [whole]
    try:
        alternatives = list(braceexpand(whole.url))
    except ValueError:
        return []
    places, absent = [], []
    for alternative in alternatives:
        if glob.has_magic(alternative):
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
    system, path = fsspec.url_to_fs(pattern)
    return (Place(system.unstrip_protocol(match)) for match in system.glob(path))


def fingerprint(files: Sequence[Place]) -> str:
    """Tells files apart by content, wherever they lie: their number and sizes, and the bytes of a sample."""
    sample = files[:: -(-len(files) // SAMPLED_FILES)]
    digest = hashlib.sha256(str(len(files)).encode())
    if not files[0].is_remote:
        digest.update(str([file.size() for file in files]).encode())
    # Few files are read more densely: a table of captions is read whole up to 64 MiB.
    pieces = max(1, SAMPLED_FILES**2 // len(sample) ** 2)
    for file in sample:
        size = file.size()
        for start in range(0, size, max(SAMPLED_BYTES, size // pieces)):
            digest.update(file.read(start, min(size, start + SAMPLED_BYTES)))
    return digest.hexdigest()
