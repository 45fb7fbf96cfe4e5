"""Trying a request again: after the wait that the server asks for, or else after our own pauses."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

T = TypeVar("T")
# For one request in all. It is less than the time for which the other ranks wait by default.
MOST_SECONDS = 1200
MOST_WAITS = 30


def asked_wait(status: int | None, headers: Mapping[str, str]) -> float | None:
    """The seconds that a refusal's `Retry-After` or `RateLimit` header asks for."""
    said = {name.lower(): value.strip() for name, value in headers.items()}
    if status not in (429, 503):
        return None
    if re.fullmatch(r"\d+(\.\d+)?", after := said.get("retry-after", "")):
        return float(after)
    if (moment := _moment(after)) is not None:
        # By the server's own clock.
        return max(0, moment - (_moment(said.get("date", "")) or time.time()))
    if status != 429:
        return None
    limits = said.get("ratelimit", "").split(",")
    spent = [limit for limit in limits if re.search(r";\s*r=0\b", limit)] or limits
    resets = re.findall(r"\b(?:t|reset)=(\d+)", ",".join(spent))
    resets = resets or re.findall(r"^\d+", said.get("ratelimit-reset") or said.get("x-ratelimit-reset", ""))
    seconds = max(map(float, resets), default=None)
    # Some servers give the moment instead.
    return max(0, seconds - time.time()) if seconds and seconds > 1e9 else seconds


def with_retries(
    call: Callable[[], T],
    passing: type[Exception],
    pauses: Iterable[float],
    warn: Callable[[Any, float], None] = lambda error, pause: None,
    most_seconds: float = MOST_SECONDS,
) -> T:
    """Repeat a call while it raises `passing`. An error's `asked_wait` is obeyed, and uses up none of our `pauses`."""
    own, waits = iter(pauses), list[float]()
    while True:
        try:
            return call()
        except passing as error:
            if (asked := getattr(error, "asked_wait", None)) is not None:
                waits.append(max(asked, 1))
            pause = next(own, None) if asked is None else waits[-1]
            if pause is None or sum(waits) > most_seconds or len(waits) > MOST_WAITS:
                raise
            warn(error, pause)
        time.sleep(pause)


def _moment(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return mktime_tz(parts) if (parts := parsedate_tz(date)) else None
    return None
