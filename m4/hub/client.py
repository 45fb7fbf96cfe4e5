"""The hub's client, with its failures as one line each."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import constants, errors, get_token
from huggingface_hub.utils import httpx

from m4.errors import Outage, UsageError, first_line
from m4.waiting import asked_wait, with_retries

logger = logging.getLogger(__name__)

T = TypeVar("T")
SECONDS_BEFORE_RETRY = (1, 4)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN."


def need_token(token: str | bool | None) -> None:
    if not isinstance(token, str) and not get_token():
        raise UsageError(f"There is no token for the hub. {_LOG_IN}")


@contextmanager
def _talking_about(repo: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except errors.HFValidationError as error:
        raise UsageError(f"{repo!r} is not a repository's name, which has the form owner/name.") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{repo} has no revision {revision!r}.") from error
    except errors.GatedRepoError as error:
        raise UsageError(f"{repo} is gated, and your token has no access to it.") from error
    except errors.RepositoryNotFoundError as error:
        hint = "" if get_token() else f" If it is private, you need a token. {_LOG_IN}"
        raise UsageError(f"The hub has no repository {repo} that you can see.{hint}") from error
    except (
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
        errors.IncompleteSnapshotError,
        httpx.HTTPError,
        ConnectionError,
        RuntimeError,
    ) as error:
        raise _explained(repo, error) from error


def retried(repo: str, revision: str | None, call: Callable[[], T]) -> T:
    """The client tries only some of its requests again."""
    return patiently(repo, revision, call, () if constants.HF_HUB_OFFLINE else SECONDS_BEFORE_RETRY)


def patiently(repo: str, revision: str | None, call: Callable[[], T], own_pauses: Iterable[float] = ()) -> T:
    """Waits for as long as the hub asks. A request that it refused so has changed nothing, and is safe to repeat."""

    def warn(error: Outage, pause: float) -> None:
        if error.asked_wait is not None:
            logger.warning("The hub is limiting requests for %s. Waiting %g s, as it asks.", repo, pause)

    return with_retries(_talking_about(repo, revision)(call), Outage, own_pauses, warn)


def _explained(repo: str, error: BaseException) -> UsageError:
    was_not_asked = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is None
    if was_not_asked or isinstance(error.__cause__ or error, errors.OfflineModeIsEnabled):
        return UsageError(f"This needs files of {repo} from the hub, but offline mode (HF_HUB_OFFLINE) is on.")
    # The client wraps the answer that tells the cause.
    while error.__cause__ and not isinstance(error, errors.HfHubHTTPError | httpx.HTTPError):
        error = error.__cause__
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    # Signed addresses carry credentials in their query.
    said = re.sub(r"\?\S+", "", getattr(error, "server_message", None) or "").strip().partition("\n")[0].rstrip(".")
    answer = f"{status}: {said}" if said else status
    if status == 413:
        return UsageError(f"The hub refused an upload to {repo} as too large ({answer}).")
    if status in (402, 507) or (status == 403 and re.search("quota|storage|limit", said, re.IGNORECASE)):
        return UsageError(f"Your storage on the hub is full ({answer}). Free some, or set hub.keep.")
    if status in (401, 403):
        return UsageError(f"The hub refused your token for {repo} ({answer}). {_LOG_IN}")
    if status and status < 500 and status not in (408, 409, 412, 429):
        return UsageError(f"The hub refused a request about {repo} ({answer}).")
    cause = f"it answered {answer}" if status else re.sub(r"\?\S+", "", first_line(error))
    state = "is limiting your requests" if status == 429 else "cannot be reached or is unavailable"
    asked = asked_wait(status, getattr(response, "headers", {}))
    when = f" in {asked:.0f} s" if asked else ""
    outage = Outage(f"The hub {state} for {repo} ({cause}). Nothing here was changed; try again{when}.")
    outage.asked_wait = asked
    return outage
