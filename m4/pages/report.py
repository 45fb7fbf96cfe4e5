"""One page about one or several runs, from their logs alone."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from m4.errors import UsageError, extra
from m4.pages.html import render
from m4.training.logs import METRICS_FILE, SAMPLES_FILE, SKIPPED_FILE, read_lines

Line = dict[str, Any]
MOST_POINTS = 400
MOST_SKIPS = 100
MOST_SAMPLE_STEPS = 6


def _one(key: str) -> Callable[[Line], dict[str, Any]]:
    return lambda line: {"": line.get(key)}


# For each chart, the named values that a step's line adds to it.
CHARTS: dict[str, Callable[[Line], dict[str, Any]]] = {
    "Loss": lambda line: {"training": line["loss"], "validation": line.get("val_loss")},
    "Loss per source": lambda line: {name: source["loss"] for name, source in line.get("sources", {}).items()},
    "Blind gap: validation loss with the wrong pictures, minus with the right": _one("val_blind_gap"),
    "Gate openings: mean |tanh| of the attention gate": lambda line: {
        f"layer {layer}": gates["attention"] for layer, gates in line.get("gates", {}).items()
    },
    "Learning rate": _one("lr"),
    "Gradient norm": _one("grad_norm"),
    "Tokens per second": lambda line: {"": line["tokens"] / line["seconds"]},
    "Skipped records per step": _one("skipped"),
}


def report_page(folders: list[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    runs = {}
    for name, folder in zip(names, folders, strict=True):
        if not (lines := read_lines(folder / METRICS_FILE)):
            raise UsageError(f"{folder} has no steps in {METRICS_FILE}. Name a run's folder.")
        runs[name if names.count(name) == 1 else str(folder)] = folder, lines
    charts = {title: _chart(title, {name: lines for name, (_, lines) in runs.items()}) for title in CHARTS}
    described = [_described(name, *run) for name, run in runs.items()]
    return render("report.html.jinja", title=", ".join(runs), charts=charts, runs=described)


def _described(name: str, folder: Path, lines: list[Line]) -> dict[str, Any]:
    latest = {
        key: line[key] for line in lines for key in ("loss", "val_loss", "val_blind_gap") if line.get(key) is not None
    }
    skips, samples = read_lines(folder / SKIPPED_FILE), read_lines(folder / SAMPLES_FILE)
    steps = sorted({sample["step"] for sample in samples})
    steps = [
        steps[index] for index in sorted({round(x) for x in np.linspace(0, len(steps) - 1, MOST_SAMPLE_STEPS)}) if steps
    ]
    by_picture: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for sample in samples:
        by_picture[sample["picture"], sample["prompt"], sample["truth"]][sample["step"]] = sample["answer"]
    return {
        "name": name,
        "steps": lines[-1]["step"],
        "tokens": sum(line["tokens"] for line in lines),
        "minutes": sum(line["seconds"] for line in lines) / 60,
        "latest": latest,
        "skips": skips[:MOST_SKIPS],
        "skipped": len(skips),
        "sample_steps": steps,
        "samples": by_picture,
    }


def _chart(title: str, runs: dict[str, list[Line]]) -> str | None:
    """A data URL; None where no run logged anything for it."""
    series = defaultdict(list)
    for run, lines in runs.items():
        for line in lines:
            for name, value in CHARTS[title](line).items():
                if value is not None:
                    series[": ".join(filter(None, [run if len(runs) > 1 else "", name]))].append((line["step"], value))
    if not series:
        return None
    figure = extra("matplotlib.figure", "report").Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for index, points in enumerate(series.values()):
        means = np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), MOST_POINTS))])
        axes.plot(
            *means.T, marker="o" if len(points) < 15 else "", markersize=3, linestyle=["-", "--", ":"][index // 10 % 3]
        )
    if any(series):
        for label in axes.legend(
            axes.lines, list(series), fontsize="small", frameon=False, ncols=1 + len(series) // 8
        ).texts:
            label.set_parse_math(False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
