"""The cases in which we race a peer. The first turn of each warms up, and is not timed."""

from collections.abc import Sequence
from statistics import median

from benchmarks.table import Rows, agree, compared, paired, spread
from benchmarks.workers import Job, Workers

TURNS = 6
# Of the fine-tuning cases.
SAMPLES_PER_STEP = 4


def _column(steps: Sequence[dict], key: str) -> list[float]:
    return [step[key] for step in steps]


def _speeds(steps: Sequence[dict], work: Sequence[float]) -> list[float]:
    return [amount / step["seconds"] for step, amount in zip(steps, work, strict=False)][1:]


def _race(workers: Workers, *jobs: Job) -> list[list[dict]]:
    ours, *peers = sides = workers.in_turns(TURNS, *jobs)
    for peer in peers:
        agree(_column(ours, "loss"), _column(peer, "loss"), workers.tolerance)
    return sides


def pretraining(workers: Workers) -> Rows:
    ours, peer = _race(workers, ("pretraining.ours",), ("pretraining.peer", 1))
    speeds = (_speeds(side, _column(ours, "tokens")) for side in (ours, peer))
    yield paired("Pretraining, tokens/s, against transformers on one document at a time", *speeds)
    for key, name in (("matmul_share", "share of the matrix-product rate"), ("mfu", "`mfu`, with attention counted")):
        yield f"Pretraining, {name}", spread(_column(ours[1:], key), ".0%"), "", ""


def padding(workers: Workers) -> Rows:
    """One side after the other, since the peer takes over 13 GiB."""
    ours, peer = (workers.in_turns(4, job)[0] for job in (("pretraining.ours",), ("pretraining.peer", 4)))
    agree(_column(ours, "loss"), _column(peer, "loss"), workers.tolerance)
    speeds = (_speeds(side, _column(ours, "tokens")) for side in (ours, peer))
    yield paired("Pretraining, tokens/s, against transformers on padded batches of 4", *speeds)
    yield compared("The same, peak GiB", ours[-1]["peak_gib"], peer[-1]["peak_gib"])


def _against_trl(workers: Workers, case: str, name: str) -> Rows:
    """TRL runs a step as one padded batch and as single samples. Which is faster depends on the case and the device."""
    sizes = SAMPLES_PER_STEP, 1
    ours, *peers = _race(workers, (f"finetuning.{case}",), *((f"finetuning.{case}", size) for size in sizes))
    mine, *theirs = (_speeds(side, [SAMPLES_PER_STEP] * TURNS) for side in (ours, *peers))
    yield paired(f"{name}, samples/s, against TRL at its faster batch size", mine, max(theirs, key=median), 2)
    for size, peer, speeds in zip(sizes, peers, theirs, strict=True):
        yield paired(f"The same, against TRL at batch size {size}", mine, speeds, 2)
        yield compared("The same, peak GiB", ours[-1]["peak_gib"], peer[-1]["peak_gib"])


def finetuning(workers: Workers) -> Rows:
    yield from _against_trl(workers, "smolvlm", "SmolVLM-256M, first epoch")


def sharing(workers: Workers) -> Rows:
    yield from _against_trl(workers, "sharing", "SmolVLM-256M, four questions an image with `share_pictures`")


def stock(workers: Workers) -> Rows:
    workers.once("finetuning.save_qwen")
    yield from _against_trl(workers, "qwen", "Qwen2.5-VL of 200M parameters, mixed image sizes")


def decoding(workers: Workers) -> Rows:
    ours, peer = workers.in_turns(TURNS, ("inference.decoding_ours",), ("inference.decoding_peer",))
    for count, name in ((1, "one image"), (8, "8 images")):
        agree(ours[0][f"tokens_{count}"], peer[0][f"tokens_{count}"], 0)
        speeds = (_column(side[1:], f"speed_{count}") for side in (ours, peer))
        yield paired(f"Decoding after {name}, tokens/s, against transformers", *speeds)
