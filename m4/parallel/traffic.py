"""Telling slow work from stuck work, by the bytes that Linux has seen a rank read, write and receive.

Processor time would not tell them apart, since a thread that waits for a GPU spins.
"""

import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Less is the chatter of logs and of idle connections.
LEAST_BYTES_A_SECOND = 1024
# torch's threads, which talk to the other ranks whether or not this one gets anywhere.
_TALKERS = ("pt_tcpstore", "pt_gloo", "gloo")
# `struct tcp_info`, as far as `tcpi_bytes_received`.
_RECEIVED = struct.Struct("128xQ")
_SELF = Path("/proc/self")


class Traffic:
    """Make it once the ranks are connected: the sockets that are open by then are left out."""

    # Looking is reading too, so the threads that look take turns, and are left out.
    _turn = threading.Lock()
    _lookers: set[str] = set()

    def __init__(self) -> None:
        self._between_ranks = {name for name, _ in _sockets()}
        self._counts: dict[str, int] = {}
        self._time = time.monotonic()

    def has_moved(self) -> bool:
        """Since the last call. For a thread that does nothing else."""
        with self._turn:
            self._lookers.add(str(threading.get_native_id()))
            counts, now = self._read(), time.monotonic()
        moved = sum(count - self._counts.get(name, 0) for name, count in counts.items())
        least = LEAST_BYTES_A_SECOND * (now - self._time)
        self._counts, self._time = counts, now
        return moved > least

    def _read(self) -> dict[str, int]:
        """Whatever is listed may be gone a moment later."""
        counts = {}
        for process in _same_program(_SELF):
            with suppress(OSError):
                counts[f"process {process.name}"] = _bytes_of(process)
        for thread in _SELF.glob("task/*"):
            with suppress(OSError):
                if thread.name in self._lookers or (thread / "comm").read_text().startswith(_TALKERS):
                    counts[f"thread {thread.name}"] = -_bytes_of(thread)
        for name, descriptor in _sockets():
            with suppress(OSError, struct.error):
                if name not in self._between_ranks:
                    counts[name] = _received_by(descriptor)
        return counts


def _same_program(process: Path) -> Iterator[Path]:
    """A process and its workers, but not a tracker's service."""
    with suppress(OSError):
        if (process / "exe").samefile(_SELF / "exe"):
            yield process
            for children in process.glob("task/*/children"):
                for child in children.read_text().split():
                    yield from _same_program(_SELF.with_name(child))


def _bytes_of(task: Path) -> int:
    """`read_bytes` has the pages of mapped files."""
    counters = dict(line.split(": ") for line in (task / "io").read_text().splitlines())
    return sum(int(counters[name]) for name in ("rchar", "wchar", "read_bytes"))


def _sockets() -> Iterator[tuple[str, int]]:
    for link in _SELF.glob("fd/*"):
        with suppress(OSError):
            if (name := link.readlink().name).startswith("socket:"):
                yield name, int(link.name)


def _received_by(descriptor: int) -> int:
    """A process's counters leave out what comes through `recv`."""
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
        (received,) = _RECEIVED.unpack(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size))
        # The first rank serves torch's store, to which the others may connect at any time.
        return 0 if str(copy.getsockname()[1]) == os.environ.get("MASTER_PORT") else received
