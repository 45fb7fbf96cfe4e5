"""How long to wait before a request is tried again: as the server says, or else by our own pauses."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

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


class Pauses:
    """Those of one request. Waits that the server asks for do not use up our own."""

    def __init__(self, own: Iterable[float], most_seconds: float = MOST_SECONDS) -> None:
        self._own, self._seconds_left, self._waits_left = iter(own), most_seconds, MOST_WAITS

    def next(self, asked: float | None) -> float | None:
        """None when it is time to give up."""
        if asked is None:
            return next(self._own, None)
        pause = max(asked, 1)
        self._seconds_left -= pause
        self._waits_left -= 1
        return pause if self._seconds_left >= 0 and self._waits_left >= 0 else None


def _moment(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return mktime_tz(parts) if (parts := parsedate_tz(date)) else None
    return None
