"""Pulling one commit of a repository into a folder: all of it, or nothing."""

import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

from m4 import files, ownership
from m4.errors import Outage, UsageError, some_of
from m4.hub.client import retried


def pull(repo: str, out: Path, revision: str | None = None, finish: Callable[[Path], None] = lambda _: None) -> str:
    """`finish` may check or change the files before they get the name `out`. Returns the commit's id."""
    out = out.resolve()
    ownership.finish_replacing(out)
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not ownership.is_untouched_pull(out))):
        raise UsageError(
            f"{out} holds files that did not come from a pull, or have changed since. Choose another folder."
        )
    info = retried(repo, revision, lambda: HfApi().model_info(repo, revision=revision))
    partial = files.partial_path(out)
    # What a broken pull of this commit has fetched is kept. Of another commit, the client could take it for current.
    begun = partial / ".cache" / str(info.sha)

    def fetch() -> None:
        snapshot_download(repo, revision=info.sha, local_dir=partial)
        if absent := [entry.rfilename for entry in info.siblings or [] if not (partial / entry.rfilename).is_file()]:
            raise Outage(f"The hub did not send {some_of(absent)} of {repo}. Nothing here was changed; try again.")

    with files.writing_to(out):
        if not begun.exists():
            files.begin_folder(out)
            begun.mkdir(parents=True)
        retried(repo, revision, fetch)
        try:
            shutil.rmtree(partial / ".cache")
            finish(partial)
            ownership.write_receipt(partial, repo=repo, commit=info.sha)
            ownership.publish(out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return str(info.sha)
