"""Pushing files so that a repository never shows half of an upload as a whole one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from m4.errors import UsageError
from m4.hub.client import need_token, patiently
from m4.ownership import MANIFEST

T = TypeVar("T")
# The hub advises fewer than 100.
FILES_IN_A_COMMIT = 90
_CHECKPOINT = re.compile(r"checkpoints/step-(\d+)/")


@dataclass(frozen=True)
class Destination:
    repo: str
    # True refuses a repository that is public.
    private: bool = True
    branch: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @cached_property
    def _api(self) -> HfApi:
        return HfApi(token=self.token)

    def create(self) -> str:
        """Make sure that the repository is there, and return its full name."""
        need_token(self.token)
        repo = self._ask(lambda: self._api.create_repo(self.repo, private=self.private, exist_ok=True)).repo_id
        if self.private and not self._ask(lambda: self._api.model_info(repo)).private:
            raise UsageError(
                f"{repo} exists and is public, and this push is to be private. Make it private on the hub, or choose "
                "another name. To push in public, say hub.private: false, --public or private=False."
            )
        if self.branch not in (None, "main"):
            self._ask(lambda: self._api.create_branch(repo, branch=str(self.branch), exist_ok=True))
        return repo

    def check(self) -> None:
        """Make sure now that a later push will be let in."""
        repo = self.create()
        # Without weights nothing is sent, but the hub is asked as for a commit.
        self._ask(lambda: self._api.preupload_lfs_files(repo, [CommitOperationAdd("config.yaml", b"\n")]))

    def files(self) -> dict[str, str]:
        """Each file there, with its git object id."""
        return {entry.path: entry.blob_id for entry in self._tree(self.branch) if hasattr(entry, "blob_id")}

    def read(self, name: str) -> bytes:
        with TemporaryDirectory() as scratch:
            path = self._ask(
                lambda: self._api.hf_hub_download(self.repo, name, revision=self.branch, local_dir=scratch)
            )
            return Path(path).read_bytes()

    def commit(
        self,
        files: Mapping[str, Path | bytes],
        message: str,
        *,
        outdated: Callable[[str], bool] = lambda _: False,
        tag: str | None = None,
    ) -> str:
        """Add `files` and delete the other ones that are `outdated`. The tag comes last. Returns the commit's id.

        More files than one commit should hold take several. Those that make a folder whole then come last.
        """
        gone = sorted((name for name in self.files() if name not in files and outdated(name)), key=_makes_whole)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(files, key=_makes_whole)),
            *(CommitOperationDelete(name) for name in reversed(gone)),
        ]
        for part in range(0, len(operations), FILES_IN_A_COMMIT):
            some = operations[part : part + FILES_IN_A_COMMIT]
            send = partial(self._api.create_commit, self.repo, some, commit_message=message, revision=self.branch)
            commit = self._ask(send).oid
        if tag:
            self._ask(partial(self._tag, tag, commit))
        return commit

    def keep_newest(self, count: int) -> None:
        """Delete the older `step-N` tags, and for good the checkpoint files that only they held."""
        refs = self._ask(lambda: self._api.list_repo_refs(self.repo))
        steps = sorted(
            (ref.name for ref in refs.tags if re.fullmatch(r"step-\d+", ref.name)), key=lambda name: int(name[5:])
        )
        # After a rollback the head is older than the abandoned steps, and they go first.
        newest = max((int(found[1]) for name in self.files() if (found := _CHECKPOINT.match(name))), default=0)
        dropped = sorted(steps, key=lambda name: int(name[5:]) <= newest)[:-count]
        if not dropped:
            return
        kept = [ref.name for ref in (*refs.branches, *refs.tags) if ref.name not in dropped]
        doomed = self._large_files(dropped, _CHECKPOINT.match) - self._large_files(kept, bool)
        stored = self._ask(lambda: [file for file in self._api.list_lfs_files(self.repo) if file.file_oid in doomed])
        # Rewriting the history would change the commits that others may have pinned.
        self._ask(lambda: self._api.permanently_delete_lfs_files(self.repo, stored, rewrite_history=False))
        for tag in dropped:
            self._ask(partial(self._api.delete_tag, self.repo, tag=tag))

    def _tag(self, tag: str, commit: str) -> None:
        try:
            self._api.create_tag(self.repo, tag=tag, revision=commit)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 409:
                raise
            # A run that went back reaches a step for the second time.
            self._api.delete_tag(self.repo, tag=tag)
            self._api.create_tag(self.repo, tag=tag, revision=commit)

    def _large_files(self, revisions: list[str], counts: Callable[[str], object]) -> set[str]:
        entries = (entry for revision in revisions for entry in self._tree(revision))
        return {lfs.sha256 for entry in entries if (lfs := getattr(entry, "lfs", None)) and counts(entry.path)}

    def _tree(self, revision: str | None) -> list[Any]:
        return self._ask(lambda: list(self._api.list_repo_tree(self.repo, recursive=True, revision=revision)))

    def _ask(self, call: Callable[[], T]) -> T:
        return patiently(self.repo, self.branch, call)


def _makes_whole(name: str) -> int:
    return 2 if name.endswith((MANIFEST, ".index.json")) else 0 if name.endswith(".safetensors") else 1


def files_in(folder: Path, prefix: str = "") -> dict[str, Path | bytes]:
    return {prefix + path.name: path for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."}
