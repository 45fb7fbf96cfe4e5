import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from m4.cli.options import AsJson
from m4.errors import UsageError


def selftest(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[WORD]...", help="Run only the checks whose names hold one.")
    ] = None,
    folder: Annotated[Path, typer.Option(help="Where to write for a while. All nodes must share it.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Check this machine, or under a launcher this job's nodes, offline."""
    from m4.training.cluster import selftest

    known = selftest.checks()
    if unknown := [word for word in names or [] if not any(word in name for name in known)]:
        raise UsageError(f"No check has {unknown[0]!r} in its name. They are {', '.join(known)}.")
    wanted = {name: check for name, check in known.items() if not names or any(word in name for word in names)}
    report = selftest.selftest(
        folder, wanted, lambda result: print(_line(result), file=sys.stderr if as_json else sys.stdout, flush=True)
    )
    statuses = [check["status"] for check in report["checks"]]
    if report.pop("rank") == 0:
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
        print(json.dumps(report) if as_json else f"{counts}, on {report['ranks']} x {report['device']}.", flush=True)
    if "failed" in statuses:
        raise typer.Exit(1)


def _line(result: dict[str, Any]) -> str:
    figures = {key: value for key, value in result.items() if key not in ("name", "status", "reason", "seconds")}
    shown = ", ".join(f"{key} {_number(value)}" for key, value in figures.items())
    return f"{result['status']:8} {result['name']:28} {result.get('reason', shown)}".rstrip()


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
