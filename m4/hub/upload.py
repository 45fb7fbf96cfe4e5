"""Pushing files so that a repository never shows half of an upload as a whole one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from m4.hub.client import need_token, talking_about
from m4.ownership import MANIFEST

# The hub advises fewer than 100.
FILES_IN_A_COMMIT = 90
_CHECKPOINT = re.compile(r"checkpoints/step-(\d+)/")


@dataclass(frozen=True)
class Destination:
    repo: str
    # For a repository that does not exist yet.
    private: bool = True
    branch: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    def create(self) -> str:
        """Make sure that the repository is there, and return its full name."""
        need_token(self.token)
        api = HfApi(token=self.token)
        with talking_about(self.repo, self.branch):
            repo = api.create_repo(self.repo, private=self.private, exist_ok=True).repo_id
            if self.branch not in (None, "main"):
                api.create_branch(repo, branch=str(self.branch), exist_ok=True)
        return repo

    def check(self) -> None:
        """Make sure now that a later push will be let in."""
        repo = self.create()
        with talking_about(repo):
            # Without weights nothing is sent, but the hub is asked as for a commit.
            HfApi(token=self.token).preupload_lfs_files(repo, [CommitOperationAdd("config.yaml", b"\n")])

    def files(self) -> dict[str, str]:
        """Each file there, with its git object id."""
        with talking_about(self.repo, self.branch):
            tree = HfApi(token=self.token).list_repo_tree(self.repo, recursive=True, revision=self.branch)
            return {entry.path: entry.blob_id for entry in tree if hasattr(entry, "blob_id")}

    def read(self, name: str) -> bytes:
        with talking_about(self.repo, self.branch), TemporaryDirectory() as scratch:
            api = HfApi(token=self.token)
            return Path(api.hf_hub_download(self.repo, name, revision=self.branch, local_dir=scratch)).read_bytes()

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
        api = HfApi(token=self.token)
        gone = sorted((name for name in self.files() if name not in files and outdated(name)), key=_makes_whole)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(files, key=_makes_whole)),
            *(CommitOperationDelete(name) for name in reversed(gone)),
        ]
        with talking_about(self.repo, self.branch):
            for part in range(0, len(operations), FILES_IN_A_COMMIT):
                some = operations[part : part + FILES_IN_A_COMMIT]
                commit = api.create_commit(self.repo, some, commit_message=message, revision=self.branch).oid
            if tag:
                try:
                    api.create_tag(self.repo, tag=tag, revision=commit)
                except errors.HfHubHTTPError as error:
                    if error.response.status_code != 409:
                        raise
                    # A run that went back reaches a step for the second time.
                    api.delete_tag(self.repo, tag=tag)
                    api.create_tag(self.repo, tag=tag, revision=commit)
        return commit

    def keep_newest(self, count: int) -> None:
        """Delete the older `step-N` tags, and for good the checkpoint files that only they held."""
        api = HfApi(token=self.token)
        with talking_about(self.repo):
            refs = api.list_repo_refs(self.repo)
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
            stored = [file for file in api.list_lfs_files(self.repo) if file.file_oid in doomed]
            # Rewriting the history would change the commits that others may have pinned.
            api.permanently_delete_lfs_files(self.repo, stored, rewrite_history=False)
            for tag in dropped:
                api.delete_tag(self.repo, tag=tag)

    def _large_files(self, revisions: list[str], counts: Callable[[str], object]) -> set[str]:
        api = HfApi(token=self.token)
        entries = (each for name in revisions for each in api.list_repo_tree(self.repo, recursive=True, revision=name))
        return {lfs.sha256 for entry in entries if (lfs := getattr(entry, "lfs", None)) and counts(entry.path)}


def _makes_whole(name: str) -> int:
    return 2 if name.endswith((MANIFEST, ".index.json")) else 0 if name.endswith(".safetensors") else 1


def files_in(folder: Path, prefix: str = "") -> dict[str, Path | bytes]:
    return {prefix + path.name: path for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."}
