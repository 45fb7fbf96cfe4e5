import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from m4 import files
from m4.config.recipes import DEFAULT, recipe_names, recipe_text
from m4.errors import UsageError
from m4.urls import VARIABLE, guarded


def init(
    file: Annotated[Path, typer.Argument(help="The config to write.")] = Path("run.yaml"),
    recipe: Annotated[str, typer.Option(help=f"One of {', '.join(recipe_names())}.")] = DEFAULT,
    data: Annotated[str | None, typer.Option(help="What to train on. Default: the recipe's own data.")] = None,
) -> None:
    """Write a short config that trains as it is."""
    shown = None if data is None else str(guarded(data))
    text = recipe_text(recipe, shown)
    if file.exists():
        raise UsageError(f"{file} exists. Name another file, or remove it.")
    if data is not None:
        from m4.config.file import load_source
        from m4.data.readers import open_dataset

        print(f"{shown} is read as {open_dataset(*load_source(data)).format}.", file=sys.stderr)
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(file, text)
    print(file)
    if shown != data:
        print(f"The URL's secret is not in the file. Put the whole URL in {VARIABLE} when you train.", file=sys.stderr)
    print(f"To train: vloom train {shlex.quote(str(file))}", file=sys.stderr)
