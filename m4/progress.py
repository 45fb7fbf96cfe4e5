"""Telling a person how work goes on: on a terminal, in a notebook or in a log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def is_watched() -> bool:
    """Whether standard error can redraw a line."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))


def progress_bar(total: int, done: int, **options: Any) -> tqdm:
    """Plain text, which needs no widgets and stays in a saved notebook. In a log it is not drawn."""
    return tqdm(total=total, initial=done, file=sys.stderr, disable=not is_watched(), **options)


def say(line: str) -> None:
    """Above any bar."""
    tqdm.write(line, file=sys.stderr)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def messages_shown(*, always: bool) -> Iterator[None]:
    """Inside, our log goes to standard error; unless `always`, only if the program has not set up logging itself."""
    logger = logging.getLogger("m4")
    before = logger.handlers, logger.propagate, logger.level
    if always or not logger.hasHandlers():
        logger.handlers, logger.propagate = [_StandardError()], False
    logger.setLevel(logging.INFO if always else logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
