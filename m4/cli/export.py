import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from m4.cli.options import Model, Trust


def export(
    source: Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[
        Literal["vloom", "idefics", "idefics3"], typer.Option(help="idefics and idefics3 load without m4.")
    ] = "vloom",
    trust_remote_code: Trust = False,
) -> None:
    """Write a checkpoint or a model as a folder for from_pretrained."""
    from m4 import export

    # Saving imports DeepSpeed, which logs to standard output.
    with redirect_stdout(sys.stderr):
        export.export(source, out, format, trust_remote_code)
    print(out)
