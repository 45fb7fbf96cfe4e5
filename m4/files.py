"""Writes that happen whole or not at all."""

import hashlib
import os
import shutil
from pathlib import Path


def partial_path(path: Path) -> Path:
    """Where `path` is built before it gets its name."""
    return path.with_name(f".{path.name}.partial")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    partial = partial_path(path)
    partial.write_text(text, "utf-8")
    flush(partial)
    partial.replace(path)


def begin_folder(path: Path) -> Path:
    """An empty folder to fill and then `publish` as `path`."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def publish_folder(path: Path) -> None:
    """Give the finished folder its name. One that had the name is removed only afterwards."""
    partial, replaced = partial_path(path), path.with_name(f".{path.name}.replaced")
    for written in (*partial.iterdir(), partial):
        flush(written)
    shutil.rmtree(replaced, ignore_errors=True)
    if path.exists():
        path.rename(replaced)
    partial.rename(path)
    flush(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that half of it is never taken for the whole."""
    doomed = partial_path(path)
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    shutil.rmtree(doomed)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
