from pathlib import Path
from typing import Annotated, Literal

import typer

from m4.cli.options import Model


def export(
    source: Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[Literal["vloom"], typer.Option(help="The layout of that folder.")] = "vloom",
) -> None:
    """Write a checkpoint as a folder for from_pretrained."""
    from m4.training import export

    export.export(source, out)
    print(out)
