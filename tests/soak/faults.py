"""Faults, each of which strikes one rank at a chosen moment."""

import errno
import multiprocessing
import os
import signal
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from m4 import files
from m4.data.storage.places import Place
from m4.training.callbacks import pusher
from m4.training.stepper import Stepper
from tests.forks import command

STRUCK = "The fault strikes."


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    # `step`, or the start of the name of a folder that is being written.
    during: str
    # Steps, or files flushed into such folders, that go by first.
    after: int


def _failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def _fill_the_disk():
    plain, os.fsync = Path.open, _failing(errno.ENOSPC)
    Path.open = lambda path, mode="r", *a, **k: (_failing(errno.ENOSPC) if mode == "a" else plain)(path, mode, *a, **k)


def _fill_the_disk_for_a_moment():
    """So that the checkpoint can take the lines that the log could not."""
    plain = Path.open

    def once(path, mode="r", *arguments, **options):
        if mode == "a":
            Path.open = plain
            _failing(errno.ENOSPC)()
        return plain(path, mode, *arguments, **options)

    Path.open = once


def train_with(fault, *words):
    """For `launch`."""
    pusher.SECONDS_BEFORE_RETRY = (0, 0, 0)
    if fault and fault.rank == int(os.environ.get("RANK", 0)):
        _arm(fault)
    command("train", *words)


def _arm(fault):
    # Shared with the loader's workers.
    unreadable, read, step, flush, passed = (
        multiprocessing.RawValue("b"),
        Place.open,
        Stepper._step,
        files.flush,
        count(),
    )
    strike = {
        "kill a rank": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "kill a worker": lambda: multiprocessing.active_children()[0].kill(),
        "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
        "full disk": _fill_the_disk,
        "full log": _fill_the_disk_for_a_moment,
        "read error": lambda: setattr(unreadable, "value", 1),
    }[fault.kind]

    def passing(moment):
        if moment.startswith(fault.during) and next(passed) == fault.after:
            print(STRUCK, flush=True)
            strike()

    Place.open = lambda *arguments: (_failing(errno.EIO) if unreadable.value else read)(*arguments)
    Stepper._step = lambda *arguments: passing("step") or step(*arguments)
    files.flush = lambda path: passing(path.parent.name) or flush(path)
