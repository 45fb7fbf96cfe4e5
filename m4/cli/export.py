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
        Literal["vloom", "idefics", "idefics3", "llava", "lfm2_vl", "gguf", "adapter"],
        typer.Option(help="vloom plan says which of them a model fits."),
    ] = "vloom",
    llama_cpp: Annotated[
        Path | None, typer.Option(help="For gguf: llama.cpp's source folder, which has its converter.")
    ] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write a checkpoint or a model as a folder for from_pretrained."""
    from m4 import export

    # Saving imports DeepSpeed, which logs to standard output.
    with redirect_stdout(sys.stderr):
        export.export(source, out, format, trust_remote_code, llama_cpp)
    print(out)
