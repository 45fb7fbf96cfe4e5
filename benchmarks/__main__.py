"""Run each case in fresh processes, ours and the peer's in turn, check that they agree, and print the ratios."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median

Measure = Callable[..., dict]
Rows = Iterator[tuple[str, str, str, str, str]]
ROUNDS = 3


def agree(ours: list[float], peer: list[float], tolerance: float) -> None:
    if max(abs(a - b) for a, b in zip(ours, peer, strict=True)) > tolerance:
        sys.exit(f"The two sides disagree: {ours} and {peer}.")


def compared(name: str, ours: float, peer: float, target: str, digits: int = 1) -> tuple[str, str, str, str, str]:
    return name, f"{ours:.{digits}f}", f"{peer:.{digits}f}", f"{ours / peer:.2f}", target


def pretraining(measure: Measure, tolerance: float) -> Rows:
    # The two are close, so they take turns: a machine's speed drifts by more than their difference.
    rounds = [[measure(f"training.pretraining_{side}") for side in ("ours", "peer")] for _ in range(ROUNDS)]
    ours, single = zip(*rounds, strict=True)
    padded = [measure("training.pretraining_padded")]
    for peer in (*single, *padded):
        agree(ours[0]["loss"], peer["loss"], tolerance)

    def warm(results: Sequence[dict], key: str) -> list[float]:
        return [value for result in results for value in result[key][1:]]

    def speed(results: Sequence[dict]) -> float:
        return median(map(truediv, warm(results, "tokens"), warm(results, "seconds")))

    def memory(results: Sequence[dict]) -> float:
        return median(result["peak_gib"] for result in results)

    yield compared("Pretraining, tokens/s, against one document at a time", speed(ours), speed(single), "1.15")
    yield compared("Pretraining, tokens/s, against padded batches of 4", speed(ours), speed(padded), "2.5")
    yield compared("Pretraining, peak GiB, against padded batches of 4", memory(ours), memory(padded), "at most 0.33")
    yield "Pretraining, share of a large matrix product's FLOP/s", f"{median(warm(ours, 'mfu')):.0%}", "", "", ""
    waiting = sum(warm(ours, "data_seconds")) / sum(warm(ours, "seconds"))
    yield "Pretraining, share of a step spent waiting for data", f"{waiting:.1%}", "", "", "under 3%"


def finetuning(measure: Measure, tolerance: float) -> Rows:
    ours, peer = (measure(f"training.finetuning_{side}") for side in ("ours", "peer"))
    agree(ours["loss"], peer["loss"], tolerance)
    for name, steps, target in (("3 epochs", 6, "1.6"), ("epoch 1", 2, "1.0")):
        speeds = (4 * steps / sum(result["seconds"][:steps]) for result in (ours, peer))
        yield compared(f"SmolVLM-256M, pictures/s, {name}", *speeds, target, digits=2)


def decoding(measure: Measure, tolerance: float) -> Rows:
    ours, peer = (measure(f"inference.decoding_{side}") for side in ("ours", "peer"))
    for count, target in ((8, "1.5"), (1, "1.0")):
        agree(ours[f"tokens_{count}"], peer[f"tokens_{count}"], 0)
        yield compared(
            f"Decoding after {count} picture(s), tokens/s", ours[f"speed_{count}"], peer[f"speed_{count}"], target
        )


def loading(measure: Measure, tolerance: float) -> Rows:
    ours, peer = (measure(f"loading.loading_{side}") for side in ("ours", "peer"))
    agree([ours["mean_pixel"]], [peer["mean_pixel"]], 2 / 255)
    yield compared("Loader, pictures/s on one core", ours["speed"], peer["speed"], "1.3")
    few, many = (measure("loading.resuming", copies) for copies in (1, 10))
    yield compared(
        "Resuming, seconds, 80 shards against our own 8",
        median(many["seconds"]),
        median(few["seconds"]),
        "under 1.2",
        2,
    )
    yield compared("Resuming, loader MiB, 80 shards against our own 8", many["peak_mib"], few["peak_mib"], "under 1.2")


def ranking(measure: Measure, tolerance: float) -> Rows:
    result = measure("inference.ranking")
    agree(result["shared_scores"], result["separate_scores"], 10 * tolerance)
    speeds = (1 / median(result[way]) for way in ("shared", "separate"))
    yield compared("Ranking 10 answers after 4 shots, queries/s, against each by itself", *speeds, "4", digits=2)


def scaling(measure: Measure, tolerance: float) -> Rows:
    for length, pictures in ((1024, 2), (1024, 20), (8192, 16)):
        result = measure("inference.row", length, pictures)
        yield (
            f"One row of {length:,} tokens and {pictures} pictures",
            f"{result['seconds']:.1f} s, {result['peak_gib']:.1f} GiB",
            "",
            "",
            "",
        )


def saving(measure: Measure, tolerance: float) -> Rows:
    behind, ahead = (measure("saving.saving", in_background) for in_background in (1, 0))
    name = f"Saving {behind['bytes'] / 1e9:.1f} GB at 100 MB/s, seconds"
    yield compared(f"{name} of stall, against the whole write", behind["stall"], ahead["stall"], "under 0.2", 2)
    lost = behind["stall"] + behind["slowing"]
    yield compared(f"{name} lost in all, with the slower steps beside it", lost, ahead["stall"], "", 2)


def reading(measure: Measure, tolerance: float) -> Rows:
    """Each case at its full size, and in the peer's column at a tenth."""

    def both(function: str, *numbers: int) -> list[dict]:
        return [measure(f"reading.{function}", tenths, *numbers) for tenths in (10, 1)]

    def row(name: str, results: list[dict], form: str, target: str) -> tuple[str, str, str, str, str]:
        return name, form.format(**results[0]), f"{form.format(**results[1])} at a tenth", "", target

    for batch in (8, 256):
        yield row(
            f"Uneven files, batch {batch}: rows seen, and the most times",
            both("evenness", batch),
            "{seen:.1%}, {most}",
            "98%, 2",
        )
    for as_tars, kind in enumerate(("row groups", "tars")):
        yield row(f"Ten {kind} sorted by class: classes in 800 rows", both("mixing", as_tars), "{classes}", "10")
    yield row("LLaVA's JSON: MB", [{"mb": each["bytes"] / 1e6} for each in both("write_llava")], "{mb:.0f}", "")
    for start, target in (("first", "0.5 GB"), ("second", "0.5 GB, 5 s")):
        yield row(f"LLaVA's JSON, {start} start", both("llava"), "{gb:.2f} GB, {start:.1f} s", target)
    both("write_parquet")
    for batch, workers in product((8, 256), (0, 2)):
        yield row(
            f"Parquet, batch {batch}, {workers} workers",
            both("parquet", batch, workers),
            "{gb:.2f} GB, {start:.1f} s",
            "1 GB",
        )
    for result in (results := both("over_http")):
        agree(result["remote"], result["local"], 0)
    yield row("An epoch over HTTP with faults: bytes sent, over the tars'", results, "{sent:.2f}", "1.1")


def video(measure: Measure, tolerance: float) -> Rows:
    measure("media.write_clips")
    long, short = (measure("media.frames", minutes) for minutes in (10, 1))
    for key, unit in (("seconds", "seconds"), ("mib", "MiB")):
        yield compared(
            f"8 frames of a 10-minute clip, {unit}, against a 1-minute one", long[key], short[key], "under 2", 2
        )


def sharing(measure: Measure, tolerance: float) -> Rows:
    shared, separate = (measure("media.questions", is_shared) for is_shared in (1, 0))
    agree([shared["loss"]], [separate["loss"]], tolerance)
    yield compared(
        "SmolVLM-256M, samples/s with share_pictures, against without", shared["speed"], separate["speed"], "2.5", 2
    )


CASES = {
    case.__name__: case
    for case in (pretraining, finetuning, decoding, loading, reading, ranking, scaling, saving, video, sharing)
}


def work(function: str, out: str, data: str, scratch: str, device: str, *numbers: str) -> None:
    from benchmarks.shared import Setting

    module, name = function.split(".")
    result = getattr(import_module(f"benchmarks.{module}"), name)(
        Setting(Path(data), Path(scratch), device), *map(int, numbers)
    )
    Path(out).write_text(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", default="data", help="where examples/sample-data has put the manual and the stamps")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {unknown.pop()}")
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    with tempfile.TemporaryDirectory() as scratch:

        def measure(function: str, *numbers: int) -> dict:
            shutil.rmtree(Path(scratch, "runs"), ignore_errors=True)
            out, places = Path(scratch, "result.json"), [os.path.abspath(options.data), scratch]  # noqa: PTH100
            command = [sys.executable, "-m", "benchmarks", "--work", function, out, *places, options.device]
            subprocess.run([*command, *map(str, numbers)], env=environment, stdout=sys.stderr, check=True)
            print(function, out.read_text()[:600], file=sys.stderr)
            return json.loads(out.read_text())

        measure("shared.save_idefics")
        if not options.cases or "loading" in options.cases:
            measure("loading.save_jpegs")
        print("| Case | Ours | Peer | Ratio | Target |\n|---|--:|--:|--:|--:|")
        for name in options.cases or CASES:
            for row in CASES[name](measure, 5e-2 if options.device == "cuda" else 2e-3):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
