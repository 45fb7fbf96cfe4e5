"""Pulling one commit of a repository into a folder: all of it, or nothing."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from m4 import files
from m4.errors import UsageError
from m4.hub.client import talking_about

RECEIPT = ".pulled.json"


def pull(repo: str, out: Path, revision: str | None = None, finish: Callable[[Path], None] = lambda _: None) -> str:
    """`finish` may check or change the files before they get the name `out`. Returns the commit's id."""
    out = out.absolute()
    _check_replaceable(out)
    with talking_about(repo, revision):
        # With the commit known and the folder new, the client has nothing stale to fall back on.
        info = HfApi().model_info(repo, revision=revision)
        partial = files.begin_folder(out)
        try:
            for entry in info.siblings or []:
                hf_hub_download(repo, entry.rfilename, revision=info.sha, local_dir=partial)
            shutil.rmtree(partial / ".cache", ignore_errors=True)
            finish(partial)
            (partial / RECEIPT).write_text(json.dumps({"repo": repo, "commit": info.sha, "files": _state_of(partial)}))
            files.publish_folder(out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return str(info.sha)


def _state_of(folder: Path) -> dict[str, list[int]]:
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != RECEIPT)
    return {str(path.relative_to(folder)): [path.stat().st_size, path.stat().st_mtime_ns] for path in found}


def _check_replaceable(out: Path) -> None:
    """An earlier pull may be replaced, unless someone has worked in it since."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / RECEIPT).is_file() or json.loads((out / RECEIPT).read_bytes())["files"] != _state_of(out):
        raise UsageError(
            f"{out} holds files that did not come from a pull, or have changed since. Choose another folder."
        )
