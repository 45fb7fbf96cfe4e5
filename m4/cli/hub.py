from pathlib import Path
from typing import Annotated

import typer

from m4.cli.options import Trust

Repo = Annotated[str, typer.Argument(help="The repository, as owner/name.")]


def push(
    source: Annotated[Path, typer.Argument(help="A saved model, a checkpoint, or a run for its latest checkpoint.")],
    repo: Repo,
    public: Annotated[
        bool, typer.Option("--public", help="Push in public. Without it, a public repository is refused.")
    ] = False,
    tag: Annotated[str | None, typer.Option(help="Default for a checkpoint: step-N.")] = None,
) -> None:
    """Send a model, or a run that can be resumed, to the hub."""
    from m4.hub.upload import Destination
    from m4.training.folder import sharing

    print(sharing.push(source, Destination(repo, private=not public), tag))


def pull(
    repo: Repo,
    out: Annotated[Path, typer.Argument(help="A new folder, or an unchanged earlier pull.")],
    revision: Annotated[str | None, typer.Option(help="A tag, a branch or a commit.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Fetch a model or a run from the hub."""
    from m4.training.folder import sharing

    sharing.pull(repo, out, revision, trust_remote_code)
    print(out)
