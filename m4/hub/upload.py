"""Pushing files as one commit, so that a repository never shows half of an upload."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from m4.hub.client import need_token, talking_about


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
        """Add `files` and delete the other ones that are `outdated`. The tag comes last. Returns the commit's id."""
        api = HfApi(token=self.token)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in self.files() if name not in files and outdated(name)),
            *(CommitOperationAdd(name, content) for name, content in files.items()),
        ]
        with talking_about(self.repo, self.branch):
            commit = api.create_commit(self.repo, operations, commit_message=message, revision=self.branch).oid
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


def files_in(folder: Path, prefix: str = "") -> dict[str, Path | bytes]:
    return {prefix + path.name: path for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."}
