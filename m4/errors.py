"""The errors for mistakes that the user can mend, and for faults that may pass."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any

_PASSING = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS, errno.EAGAIN, errno.ENOMEM}
_PASSING |= {errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}


class UsageError(ValueError):
    """Its message names the cause and the fix; the command prints it without a traceback."""


class Outage(UsageError):
    """Storage or the network has failed, and the same work may succeed later."""


def is_passing(error: BaseException) -> bool:
    """Whether it says that something is out of reach, rather than missing or wrong."""
    if isinstance(error, Outage | ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING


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
