"""Downloads, decompressed files and indices on disk: made once for all of a node's processes, and bounded."""

import hashlib
import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from filelock import FileLock
from huggingface_hub import constants

from m4 import files
from m4.data.settings import Limits

logger = logging.getLogger(__name__)

# Raised when what an entry holds changes, so that older ones are not read.
VERSION = 1
# A partial entry of this age has lost its maker.
_ABANDONED_SECONDS = 86400
# An entry that is needed again so soon after it gave way shows that the cache is too small.
_TOO_SOON_SECONDS = 10
# Any other file there is the user's.
_ENTRY = re.compile(r"[0-9a-f]{64}\.(data|partial)")
Build = Callable[[IO[bytes]], object]


@dataclass
class Cache:
    """The entries that were used longest ago give way. One that is asked for again is made again."""

    folder: Path
    limit: int
    # When this process last used each entry.
    _used: dict[str, float] = field(default_factory=dict)
    # Bytes added since the size was last looked at.
    _added: float = math.inf
    _has_warned: bool = False

    @classmethod
    def of(cls, limits: Limits) -> "Cache":
        folder = Path(limits.cache_dir or Path(constants.HF_ASSETS_CACHE, "m4")).expanduser()
        return cls(folder, int(limits.cache_gb * 1e9))

    def open(self, key: str, build: Build) -> IO[bytes]:
        path = self.folder / f"{hashlib.sha256(f'{VERSION} {key}'.encode(errors='replace')).hexdigest()}.data"
        with suppress(FileNotFoundError):
            return self._opened(path)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise PermissionError(f"Cannot write to the data cache {self.folder}. Set cache_dir to another folder.")
        with FileLock(path.with_suffix(".lock")):
            with suppress(FileNotFoundError):
                return self._opened(path)
            return self._built(path, build)

    def one_at_a_time(self) -> FileLock:
        """For work that takes much memory."""
        return FileLock(self.folder / "heavy.lock")

    def _opened(self, path: Path) -> IO[bytes]:
        file = path.open("rb")
        self._used[path.name] = time.monotonic()
        # Another user's entry cannot be touched.
        with suppress(OSError):
            os.utime(file.fileno())
        return file

    def _built(self, path: Path, build: Build) -> IO[bytes]:
        if time.monotonic() - self._used.get(path.name, -math.inf) < _TOO_SOON_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning("%s cannot hold the files that are being read, which is slow. Raise cache_gb.", self.folder)
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                build(file)
            files.flush(partial)
            # Opened first, since another process may remove it at once.
            opened = partial.open("rb")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        self._added += os.fstat(opened.fileno()).st_size
        if self._added > self.limit / 64:
            self._make_room(path)
        self._used[path.name] = time.monotonic()
        return opened

    def _make_room(self, newest: Path) -> None:
        self._added, entries = 0, []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                entries += [(path.stat(), path)] if _ENTRY.fullmatch(path.name) else []
        size = sum(status.st_size for status, _ in entries)
        entries.sort(key=lambda entry: entry[0].st_mtime_ns, reverse=True)
        while size > self.limit and entries:
            status, path = entries.pop()
            if path != newest and (path.suffix == ".data" or time.time() - status.st_mtime > _ABANDONED_SECONDS):
                size -= status.st_size
                with suppress(PermissionError):
                    path.unlink(missing_ok=True)
