"""Keeping a second launch away from what one is writing."""

import errno
import fcntl
import logging
import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from m4 import files
from m4.errors import UsageError

logger = logging.getLogger(__name__)

_held: set[int] = set()


@contextmanager
def exclusive(path: Path, refusal: Callable[[], str]) -> Iterator[None]:
    """Lock a file, which is made if it is missing. If another has the lock, `refusal` gives the error's message.

    Meanwhile the file may be read, written and copied, but not replaced. A killed process leaves no lock behind.
    """
    with files.writing_to(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UsageError(refusal()) from None
            logger.warning("%s cannot be locked (%s): make sure that no other launch uses it.", path, error.strerror)
        yield
    finally:
        _held.remove(descriptor)
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    """The lock belongs to this descriptor. One from `lockf` would go when the process closed any other of the file."""
    if sys.platform == "linux":
        # A record lock on the whole file, since some cluster file systems keep `flock` to one node.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _let_go() -> None:
    """A loader worker that outlives its run must not keep the lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go)
