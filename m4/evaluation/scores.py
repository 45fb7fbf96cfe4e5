"""Metrics as sums over samples, so that any resampling of them can be scored, and their intervals."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from m4.errors import extra

RESAMPLES = 1000
CIDER_ORDERS = (1, 2, 3, 4)
CIDER_SIGMA = 6.0


@dataclass(frozen=True)
class Metric:
    # (samples, anything)
    statistics: np.ndarray
    # From the column sums of some samples' statistics to their score.
    of_sums: Callable[[np.ndarray], float]

    @classmethod
    def mean_of(cls, values: Sequence[float]) -> "Metric":
        return cls(np.array([(value, 1) for value in values], dtype=float), lambda sums: sums[0] / sums[1])

    @property
    def value(self) -> float:
        return float(self.of_sums(self.statistics.sum(0)))

    def interval(self, seed: int) -> list[float]:
        """The middle 95% of the scores of bootstrap resamples."""
        chance, count = np.random.default_rng(seed), len(self.statistics)
        scores = [self.of_sums(self.statistics[chance.integers(count, size=count)].sum(0)) for _ in range(RESAMPLES)]
        return np.quantile(scores, [0.025, 0.975]).tolist()


def words(text: str) -> list[str]:
    """In lower case, without punctuation, except inside a word."""
    return re.findall(r"\w+(?:[-'.]\w+)*", text.lower())


def exact_match(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    return Metric.mean_of([said.strip() in right for said, right in zip(predictions, references, strict=True)])


def bleu(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """Corpus BLEU-4 on `words`, from 0 to 1."""
    scorer = extra("sacrebleu", "eval").BLEU(tokenize="none", effective_order=True)
    found = (
        scorer.sentence_score(" ".join(words(said)), [" ".join(words(text)) for text in right])
        for said, right in zip(predictions, references, strict=True)
    )

    def of_sums(sums: np.ndarray) -> float:
        return scorer.compute_bleu(sums[:4].tolist(), sums[4:8].tolist(), sums[8], sums[9]).score / 100

    return Metric(np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in found]), of_sums)


def cider_d(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """From 0 to 10. How rare an n-gram is follows from these references, so the score depends on the set's size."""

    def grams(tokens: list[str], order: int) -> Counter[tuple[str, ...]]:
        return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))

    truths = [[words(text) for text in right] for right in references]
    images_with = Counter(
        gram for right in truths for gram in {g for text in right for n in CIDER_ORDERS for g in grams(text, n)}
    )

    def weighted(tokens: list[str], order: int) -> dict[tuple[str, ...], float]:
        counts = grams(tokens, order).items()
        return {gram: count * math.log(len(truths) / max(1, images_with[gram])) for gram, count in counts}

    def similarity(said: list[str], truth: list[str], order: int) -> float:
        ours, theirs = weighted(said, order), weighted(truth, order)
        overlap = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
        # The reference implementation measures length in bigrams.
        gap = max(1, len(said)) - max(1, len(truth))
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        return overlap / (norms or 1) * math.exp(-(gap**2) / (2 * CIDER_SIGMA**2))

    return Metric.mean_of(
        [
            10 * float(np.mean([similarity(words(said), truth, order) for truth in right for order in CIDER_ORDERS]))
            for said, right in zip(predictions, truths, strict=True)
        ]
    )


def anls(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """DocVQA's: the edit similarity to the nearest answer, or 0 where it is not above a half."""
    similarity = extra("rapidfuzz.distance", "eval").Levenshtein.normalized_similarity
    best = (
        max(similarity(*(" ".join(text.lower().split()) for text in (said, truth))) for truth in right)
        for said, right in zip(predictions, references, strict=True)
    )
    return Metric.mean_of([score if score > 0.5 else 0 for score in best])
