"""The errors for mistakes that the user can mend, and for faults that may pass."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from m4.urls import VARIABLE, Url, without_secrets

_PASSING = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS, errno.EAGAIN, errno.ENOMEM}
_PASSING |= {errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}


class UsageError(ValueError):
    """Its message names the cause and the fix; the command prints it without a traceback."""

    def __init__(self, *args: object) -> None:
        # It may quote a record, an override or another library.
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in args))


class Outage(UsageError):
    """Storage or the network has failed, and the same work may succeed later."""

    # The seconds for which the server asked us to wait, if it said.
    asked_wait: float | None = None


def is_passing(error: BaseException) -> bool:
    """Whether it says that something is out of reach, rather than missing or wrong."""
    if isinstance(error, Outage | ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING


def check_is_whole(key: str, url: Url) -> None:
    if url.is_redacted:
        raise UsageError(
            f"{key} is {url}, whose secret part was not stored. Give the whole URL again, with the override "
            f"'{key}=URL' or in the environment variable {VARIABLE}."
        )


@contextmanager
def keeping_secret(path: str) -> Iterator[None]:
    """Around others' code that is given a URL's private form. An error that would show it is replaced."""
    try:
        yield
    except Exception as error:
        told = "".join(traceback.format_exception(error))
        if not (isinstance(path, Url) and path.has_secret) or path.hidden_in(told) == told:
            raise
        kinds = (FileNotFoundError, PermissionError, ConnectionError, TimeoutError, OSError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        raise (type(error) if isinstance(error, UsageError) else kind)(path.hidden_in(str(error))) from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or nothing."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def extra(module: str, name: str) -> Any:
    """Import a module that comes with one of this package's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module.partition('.')[0]}. In m4's folder, run: pip install '.[{name}]'"
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest
