"""Counting what goes through the model, for each source, over micro-batches and ranks."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from m4.data.dataset import Skip
from m4.distributed import ranks

COUNTS = ("tokens", "learned_tokens", "documents", "cuts", "images")


@dataclass
class Tally:
    """Each array has an entry for each source."""

    counts: dict[str, np.ndarray]
    epochs: np.ndarray
    # Tokens with the padding among them.
    positions: int = 0
    skipped: int = 0
    skips: list[Skip] = field(default_factory=list)

    @classmethod
    def empty(cls, sources: int) -> "Tally":
        return cls({name: np.zeros(sources, dtype=np.int64) for name in COUNTS}, np.zeros(sources, dtype=np.int64))

    def __add__(self, other: "Tally") -> "Tally":
        counts = {name: values + other.counts[name] for name, values in self.counts.items()}
        totals = self.positions + other.positions, self.skipped + other.skipped, self.skips + other.skips
        return Tally(counts, np.maximum(self.epochs, other.epochs), *totals)

    def over_ranks(self) -> "Tally":
        """Every rank gets the numbers. Only the first learns which records the others skipped."""
        summed = ranks.summed(np.concatenate([*self.counts.values(), [self.positions, self.skipped]]))
        counts, (positions, skipped) = np.split(summed[:-2], len(COUNTS)), summed[-2:].tolist()
        skips = [skip for share in ranks.gather_on_main(self.skips) for skip in share] if skipped else []
        return Tally(dict(zip(COUNTS, counts, strict=True)), ranks.highest(self.epochs), positions, skipped, skips)

    def total(self, name: str) -> int:
        return int(self.counts[name].sum())

    def report(self, losses: np.ndarray, names: list[str]) -> dict[str, Any]:
        """`losses` has each source's summed cross-entropy."""
        learned = self.counts["learned_tokens"]
        sources = {
            name: {
                "loss": mean(losses[index], learned[index]),
                "tokens": int(self.counts["tokens"][index]),
                "documents": int(self.counts["documents"][index]),
                "epoch": int(self.epochs[index]),
            }
            for index, name in enumerate(names)
            if learned[index]
        }
        totals = {name: self.total(name) for name in COUNTS}
        return {"loss": mean(losses.sum(), learned.sum()), **totals, "skipped": self.skipped, "sources": sources}


def mean(total: float, count: float) -> float | None:
    """None where JSON has no number."""
    return float(total / count) if count and math.isfinite(total) else None
