"""Files behind a URL. What may pass is tried again, and is never taken for a missing file."""

import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any, NamedTuple, TypeVar

import fsspec
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, httpx

from m4.errors import UsageError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")
SECONDS_BEFORE_RETRY = (0.5, 2, 8, 30)
SECONDS_OF_SILENCE = 60
# What file systems say that changes with a file's content.
_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "LastModified", "created", "blob_id", "md5Hash", "generation")


class Facts(NamedTuple):
    is_file: bool
    # It changes when the content does.
    version: str


def shown(url: str) -> str:
    """Without the query, in which a signed address has its credentials."""
    return url.partition("?")[0] if _is_web(url) else url


def facts(url: str) -> Facts:
    """Raises `FileNotFoundError`."""

    def ask() -> Facts:
        if not _is_web(url):
            system, path = _system(url)
            found = system.info(path)
            return Facts(found["type"] == "file", repr([found.get(key) for key in _VERSION_KEYS]))
        with _answer("HEAD", url) as answer:
            marks = [answer.headers.get(name) for name in ("Content-Length", "ETag", "Last-Modified")]
            is_listing = answer.headers.get("Content-Type", "").startswith("text/html")
            return Facts(not is_listing, repr(marks) if any(marks) else uuid.uuid4().hex)

    return _retried(url, ask)


def download(url: str, file: IO[bytes]) -> None:
    """The whole file in one request, which every server can answer."""

    def fetch() -> None:
        file.seek(0)
        file.truncate()
        if _is_web(url):
            with _answer("GET", url) as answer:
                file.writelines(answer.iter_raw())
        else:
            system, path = _system(url)
            with system.open(path, "rb") as source:
                shutil.copyfileobj(source, file, 2**24)

    _retried(url, fetch)


def names_below(url: str) -> list[str]:
    system, root = _system(url)
    # An error at a folder further down would otherwise leave its files out.
    walk = _retried(url, lambda: system.find(root, **{"on_error": "raise"} if _is_web(url) else {}))
    return [path.removeprefix(root).lstrip("/") for path in walk]


def matches(pattern: str) -> list[str]:
    system, path = _system(pattern)
    return [system.unstrip_protocol(match) for match in _retried(pattern, lambda: system.glob(path))]


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _system(url: str) -> tuple[Any, str]:
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        hint = " In m4's folder, run: pip install '.[s3]'" if url.startswith("s3") else ""
        raise UsageError(f"Cannot open {url}: {first_line(error)}.{hint}") from error


@cache
def _client(process: int) -> Any:
    """A connection must not cross into a worker."""
    return httpx.Client(follow_redirects=True, timeout=SECONDS_OF_SILENCE, headers={"Accept-Encoding": "identity"})


@contextmanager
def _answer(method: str, url: str) -> Iterator[Any]:
    """Not through fsspec, which reports any failure of a web server as a missing file."""
    headers = build_hf_headers() if url.startswith(f"{constants.ENDPOINT}/datasets/") else {}
    with _client(os.getpid()).stream(method, url, headers=headers) as answer:
        status = answer.status_code
        if status < 400:
            yield answer
        elif method == "HEAD" and status in (400, 403, 405, 501):
            # An address may be signed for GET alone.
            with _answer("GET", url) as other:
                yield other
        elif status in (404, 410):
            raise FileNotFoundError(f"the server answered {status}")
        else:
            kind = ConnectionError if status >= 500 or status in (408, 429) else PermissionError
            raise kind(f"the server answered {status}")


def _retried(url: str, call: Callable[[], T]) -> T:
    """Its errors are the system's kind, so that they are not taken for a bad record."""
    pauses = iter(SECONDS_BEFORE_RETRY)
    while True:
        try:
            return call()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{shown(url)} does not exist ({first_line(error)}).") from error
        except UsageError:
            raise
        except Exception as error:
            # Each file system has errors of its own, and they share no base.
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise PermissionError(f"Cannot read {shown(url)}: {first_line(error)}.") from error
            if (pause := next(pauses, None)) is None:
                raise ConnectionError(f"Cannot fetch {shown(url)}: {first_line(error)}.") from error
            logger.warning("Fetching %s failed (%s), and is tried again.", shown(url), first_line(error))
            time.sleep(pause)
