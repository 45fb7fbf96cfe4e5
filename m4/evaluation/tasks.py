"""The tasks: each predicts something for a batch of queries, and scores all predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from m4.errors import UsageError
from m4.evaluation import scores
from m4.evaluation.predictor import Predictor
from m4.evaluation.samples import Sample, with_examples
from m4.evaluation.scores import Metric
from m4.evaluation.vqa import vqa_accuracy

# A sample, after the examples that its prompt begins with.
Query = tuple[list[Sample], Sample]
Prediction = dict[str, Any]
MOST_CLASSES = 5000


class Task(Protocol):
    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]: ...

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]: ...


@dataclass(frozen=True)
class Generate:
    metrics: dict[str, Callable[..., Metric]]
    max_new_tokens: int

    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]:
        texts = predictor.generate([with_examples(*query, None) for query in queries], self.max_new_tokens)
        # A line break ends each example's answer, and so the model's.
        return [{"prediction": text.strip().partition("\n")[0].strip()} for text in texts]

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]:
        said, right = [found["prediction"] for found in predictions], [sample.answers for sample in samples]
        return {name: metric(said, right) for name, metric in self.metrics.items()}


class Classify:
    """Ranks a sample's own choices, or else all the distinct answers of the data set."""

    def __init__(self, everything: list[Sample]) -> None:
        self.classes = tuple(sorted({answer for s in everything if not s.document.choices for answer in s.answers}))
        if len(self.classes) > MOST_CLASSES:
            raise UsageError(
                f"The data has {len(self.classes)} distinct answers: too many to rank. Try --task caption."
            )

    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]:
        options = [sample.document.choices or self.classes for _, sample in queries]
        groups = [
            [with_examples(*query, option) for option in own] for query, own in zip(queries, options, strict=True)
        ]
        return [
            {"prediction": own[int(np.argmax(ranked))], "log_likelihood": max(ranked)}
            for own, ranked in zip(options, predictor.rank(groups), strict=True)
        ]

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]:
        return {"accuracy": scores.exact_match([p["prediction"] for p in predictions], [s.answers for s in samples])}


class Perplexity:
    """Over the tokens that training would learn, with long documents cut as it cuts them."""

    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]:
        documents = [with_examples(shots, s, s.answers[0]) if shots else s.document for shots, s in queries]
        pieces = [predictor.encoder.pieces(document) for document in documents]
        rows, size = [piece for own in pieces for piece in own], len(queries)
        losses = iter(
            [loss for first in range(0, len(rows), size) for loss in predictor.losses(rows[first : first + size])]
        )
        return [
            {"loss": sum(next(losses) for _ in own), "tokens": sum(int(piece.learned.sum()) for piece in own)}
            for own in pieces
        ]

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]:
        sums = np.array([[found["loss"], found["tokens"]] for found in predictions])
        return {
            "perplexity": Metric(sums, lambda s: math.exp(s[0] / s[1])),
            "loss": Metric(sums, lambda s: s[0] / s[1]),
        }


_CAPTION_METRICS = {"cider": scores.cider_d, "bleu": scores.bleu, "exact_match": scores.exact_match}
# From all of the data's samples, and the longest answer wanted.
TASKS: dict[str, Callable[[list[Sample], int | None], Task]] = {
    "caption": lambda _, length: Generate(_CAPTION_METRICS, length or 40),
    "vqa": lambda _, length: Generate({"vqa_accuracy": vqa_accuracy, "anls": scores.anls}, length or 16),
    "classify": lambda samples, _: Classify(samples),
    "perplexity": lambda *_: Perplexity(),
}
