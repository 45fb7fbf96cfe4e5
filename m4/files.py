"""Writes that happen whole or not at all."""

import hashlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from m4.errors import Outage, UsageError, first_line, is_passing


def partial_path(path: Path) -> Path:
    """Where `path` is built before it gets its name."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failure to write into one line."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        # safetensors passes the system's error on as text.
        number = re.search(r"os error (\d+)", str(error))
        cause = OSError(int(number[1]), os.strerror(int(number[1]))) if number else error
        reason = getattr(cause, "strerror", None) or first_line(cause)
        kind = Outage if is_passing(cause) else UsageError
        raise kind(f"Cannot write {path}: {reason}. What was saved before is intact.") from error


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def encodable(text: str) -> str:
    """A file name's bytes that are not UTF-8 become escapes, which JSON and YAML read back as the same name."""
    return text.encode(errors="backslashreplace").decode()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encodable(text).encode())


def write_bytes(path: Path, content: bytes) -> None:
    partial = partial_path(path)
    with writing_to(path):
        partial.write_bytes(content)
        flush(partial)
        partial.replace(path)


def follow_umask(folder: Path, pattern: str = "**/*") -> None:
    """Give files the mode of any new file there. safetensors makes its own readable by their owner alone."""
    # The umask cannot be read without setting it, which other threads would feel.
    probe = folder / f".mode-{uuid.uuid4().hex}"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for path in folder.glob(pattern):
        if stat.S_ISREG(own := path.lstat().st_mode) and own != mode:
            path.chmod(stat.S_IMODE(mode))


def begin_folder(path: Path) -> Path:
    """An empty folder to fill, for `ownership.publish` to give the name `path`."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def remove_folder(path: Path) -> None:
    """It loses its name first, so that half of it is never taken for the whole."""
    doomed = partial_path(path)
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    shutil.rmtree(doomed)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
