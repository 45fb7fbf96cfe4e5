"""The hub's client, with its failures as one line each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors, get_token
from huggingface_hub.utils import httpx

from m4.errors import UsageError, first_line

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN."


class HubUnavailable(UsageError):
    """The same request may work later."""


def need_token(token: str | bool | None) -> None:
    if not isinstance(token, str) and not get_token():
        raise UsageError(f"There is no token for the hub. {_LOG_IN}")


@contextmanager
def talking_about(repo: str, revision: str | None = None) -> Iterator[None]:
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
        httpx.HTTPError,
        ConnectionError,
        RuntimeError,
    ) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise UsageError(f"The hub refused your token for {repo} ({status}). {_LOG_IN}") from error
        # Signed addresses carry credentials in their query.
        cause = re.sub(r"\?\S+", "", first_line(error))
        raise HubUnavailable(f"The hub failed on {repo}: {cause} Nothing here was changed; try again.") from error
