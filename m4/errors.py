"""The error for mistakes that the user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Its message names the cause and the fix; the command prints it without a traceback."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or nothing."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest
