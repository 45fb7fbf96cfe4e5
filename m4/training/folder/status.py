"""How a launch ends, and the files that ask for it and tell of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from m4 import files
from m4.errors import is_passing
from m4.parallel import ranks

STOP_FILE = "STOP"
# Why the last launch ended, for job scripts: a launcher's exit status says too little.
STATUS_FILE = "status"
# `stopped` is a person's wish. `interrupted` means that the run should be started again.
FINISHED, STOPPED, INTERRUPTED = "finished", "stopped", "interrupted"
# It failed through something that may pass, so starting it again is worth a few tries.
FAULTED = "faulted"


def read_status(folder: Path) -> str | None:
    path = folder / STATUS_FILE
    text = path.read_bytes().decode(errors="replace").strip() if path.is_file() else None
    return text if text in (FINISHED, STOPPED, INTERRUPTED, FAULTED) else None


def record_status(folder: Path, status: str | None) -> None:
    """Write how the launch ended, and use up the stop file; None is for one that has only begun."""
    if status is None:
        (folder / STATUS_FILE).unlink(missing_ok=True)
        return
    if read_status(folder) != status:
        files.write_text(folder / STATUS_FILE, status + "\n")
    (folder / STOP_FILE).unlink(missing_ok=True)


@contextmanager
def faults_recorded(folder: Path) -> Iterator[None]:
    """The word is written beforehand, since a full disk would not take it."""
    spare = folder / f".{FAULTED}"
    try:
        ranks.on_main(lambda: files.write_text(spare, FAULTED + "\n"))
        yield
    except Exception as error:
        if ranks.is_main() and is_passing(error):
            with suppress(OSError):
                spare.replace(folder / STATUS_FILE)
        raise
    finally:
        with suppress(OSError):
            if ranks.is_main():
                spare.unlink()
