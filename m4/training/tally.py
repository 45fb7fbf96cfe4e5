"""Counting what went through the model, for each source, over micro-batches and ranks."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from m4.data.dataset import Skip
from m4.data.packing import Row
from m4.distributed import ranks

_COUNTS = ("tokens", "learned_tokens", "documents", "cuts", "images")


@dataclass
class Tally:
    """Of the rows of all ranks. Each array has an entry for each source."""

    counts: dict[str, np.ndarray]
    epochs: np.ndarray
    skips: list[Skip] = field(default_factory=list)

    @classmethod
    def of(cls, rows: list[Row], sources: int) -> "Tally":
        """Of these rows alone."""
        counts, epochs = np.zeros((len(_COUNTS), sources), dtype=np.int64), np.zeros(sources, dtype=np.int64)
        for segment in (segment for row in rows for segment in row.segments):
            pictures = 0 if segment.pixels is None else len(segment.pixels)
            cut = segment.continues or segment.shortened
            found = len(segment.ids), segment.learned.sum(), not segment.continues, cut, pictures
            counts[:, segment.source] += np.array(found)
            epochs[segment.source] = max(epochs[segment.source], segment.epoch + 1)
        return cls(dict(zip(_COUNTS, counts, strict=True)), epochs, [skip for row in rows for skip in row.skips])

    def __add__(self, other: "Tally") -> "Tally":
        counts = {name: values + other.counts[name] for name, values in self.counts.items()}
        return Tally(counts, np.maximum(self.epochs, other.epochs), self.skips + other.skips)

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
        totals = {name: self.total(name) for name in _COUNTS}
        return {"loss": mean(losses.sum(), learned.sum()), **totals, "skipped": len(self.skips), "sources": sources}


def mean(total: float, count: float) -> float | None:
    """None where JSON has no number."""
    return float(total / count) if count and math.isfinite(total) else None


def losses_by_source(token_losses: Tensor, sources: Tensor, count: int) -> Tensor:
    sums = token_losses.new_zeros(count, dtype=torch.float64)
    return sums.index_add_(0, sources.to(sums.device).clamp(min=0).flatten(), token_losses.double().flatten())


def over_ranks(tally: Tally) -> Tally:
    first, *others = ranks.gather(tally)
    return sum(others, first)
