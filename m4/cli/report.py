from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders; several are laid over each other.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html in the first run's folder.")] = None,
) -> None:
    """Write one self-contained page of curves, samples and skipped records."""
    from m4 import files, ownership
    from m4.pages.report import report_page

    out = out or runs[0] / "report.html"
    page = report_page(runs)
    ownership.claim_output(out, ownership.is_page, "a page that this command wrote")
    files.write_text(out, page)
    print(out)
