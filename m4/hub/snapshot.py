"""Reading one commit of a repository through the client's cache. A missing file and an unreachable one differ."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from tqdm import tqdm

from m4.compat.huggingface_hub import offline
from m4.hub.client import retried

DOWNLOADS_AT_ONCE = 8
_ACCESS = ("cache_dir", "token", "local_files_only", "force_download")


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **options | {"disable": True})


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    # Unknown where another program filled the cache, and the hub was not reached.
    names: frozenset[str] | None

    def file(self, name: str, options: dict[str, Any]) -> Path | None:
        """None only if the commit has no such file."""
        if self.names is not None and name not in self.names:
            return None
        cached = try_to_load_from_cache(self.repo, name, options.get("cache_dir"), self.commit)
        is_offline = constants.HF_HUB_OFFLINE or options.get("local_files_only")
        # Offline, with no list of the files, the cache is all that there is to go by.
        if not isinstance(cached, str) and self.names is None and (cached is not None or is_offline):
            return None
        if isinstance(cached, str) and not options.get("force_download"):
            return Path(cached)
        found = retried(self.repo, self.commit, partial(self._download, name, options))
        return Path(found) if found else None

    def fetch(self, patterns: Iterable[str], options: dict[str, Any]) -> None:
        """In parallel."""
        wanted = {name for pattern in patterns for name in self._matching(pattern)}
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as threads:
            list(threads.map(partial(self.file, options=options), sorted(wanted)))

    def folder(self, options: dict[str, Any]) -> Path:
        cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        return cache / f"models--{self.repo.replace('/', '--')}" / "snapshots" / self.commit

    def _matching(self, pattern: str) -> list[str]:
        if self.names is None:
            return [] if "*" in pattern else [pattern]
        return [name for name in self.names if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")]

    def _download(self, name: str, options: dict[str, Any]) -> str | None:
        with suppress(errors.RemoteEntryNotFoundError) if self.names is None else nullcontext():
            return hf_hub_download(self.repo, name, revision=self.commit, **_access(options))
        return None


@dataclass
class Snapshots:
    by_name: dict[tuple[str, str | None], Snapshot] = field(default_factory=dict)
    # Whether all that will be read of them is in the cache.
    are_fetched: bool = False


# Not an argument, since names are also resolved inside constructors that transformers and users call.
_RESOLVED: ContextVar[Snapshots] = ContextVar("snapshots")


def snapshot_of(repo: str, options: dict[str, Any]) -> Snapshot:
    """The commit that `revision` names or, if the hub is out of reach, that it named when the cache was filled."""
    revision, known = options.get("revision"), _RESOLVED.get(Snapshots()).by_name
    if (repo, revision) in known:
        return known[repo, revision]
    # The client lists the commit's files on the way, and keeps the list.
    resolve = partial(snapshot_download, repo, revision=revision, allow_patterns="config.json", **_access(options))
    commit, names = Path(retried(repo, revision, partial(resolve, tqdm_class=_NoBar))).name, None
    with suppress(errors.CachedRepoTreeNotFoundError):
        names = frozenset(
            file.path for file in get_cached_repo_tree(repo, revision=commit, cache_dir=options.get("cache_dir"))
        )
    return known.setdefault((repo, revision), Snapshot(repo, commit, names))


@contextmanager
def resolved_once(known: Snapshots | None = None) -> Iterator[None]:
    """Inside, a name keeps the commit that it first had. New ones are added to `known`."""
    token = _RESOLVED.set(known or _RESOLVED.get(Snapshots()))
    try:
        yield
    finally:
        _RESOLVED.reset(token)


def no_second_download() -> AbstractContextManager[None]:
    """Around libraries that ask the hub by themselves."""
    return offline() if _RESOLVED.get(Snapshots()).are_fetched else nullcontext()


def _access(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _ACCESS if options.get(key) is not None}
