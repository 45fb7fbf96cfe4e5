"""The tasks: each predicts something for a batch of queries, and scores all predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from m4.errors import UsageError
from m4.evaluation import scores
from m4.evaluation.answering import Answering, without_reasoning
from m4.evaluation.choices import choice_named
from m4.evaluation.samples import Sample, with_examples
from m4.evaluation.scores import Metric
from m4.evaluation.vqa import vqa_accuracy
from m4.inference.predictor import Predictor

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
    answering: Answering

    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]:
        prompts = [with_examples(*query, None) for query in queries]
        answers = self.answering.answers(predictor, prompts, has_examples=bool(queries[0][0]))
        return [
            {"prediction": text} | _option(sample, choice_named(text, sample.document)) | ({"cut": True} if cut else {})
            for (_, sample), (text, cut) in zip(queries, answers, strict=True)
        ]

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]:
        said, right = zip(*map(_compared, samples, (found["prediction"] for found in predictions)), strict=True)
        return {name: metric(said, right) for name, metric in self.metrics.items()}


def _compared(sample: Sample, said: str) -> tuple[str, tuple[str, ...]]:
    """What a metric gets of an answer and of the right ones. A choice is either right or wrong."""
    if not (choices := sample.document.choices):
        return said, tuple(map(without_reasoning, sample.answers))
    number = choice_named(said, sample.document)
    is_right = number is not None and choices[number] in sample.answers
    return sample.answers[0] if is_right else "", sample.answers[:1]


def _option(sample: Sample, number: int | None) -> Prediction:
    return {"option": sample.document.choices[number]} if sample.document.options and number is not None else {}


class Classify:
    """Ranks a sample's own choices, or else all the distinct answers of the data set."""

    def __init__(self, classes: set[str]) -> None:
        self.classes = tuple(sorted(classes))
        if len(self.classes) > MOST_CLASSES:
            raise UsageError(
                f"The data has {len(self.classes)} distinct answers: too many to rank. Try --task caption."
            )

    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]:
        wordings = [self._wordings(sample) for _, sample in queries]
        groups = [
            [with_examples(*query, text) for texts in own for text in texts]
            for query, own in zip(queries, wordings, strict=True)
        ]
        found = []
        for (_, sample), own, ranked in zip(queries, wordings, map(iter, predictor.rank(groups)), strict=True):
            totals = [float(np.logaddexp.reduce([next(ranked) for _ in texts])) for texts in own]
            best = int(np.argmax(totals))
            found.append(
                {
                    "prediction": (sample.document.options or [texts[0] for texts in own])[best],
                    "log_likelihood": totals[best],
                }
                | _option(sample, best)
            )
        return found

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]:
        chosen = [str(found.get("option", found["prediction"])) for found in predictions]
        return {"accuracy": scores.exact_match(chosen, [sample.answers for sample in samples])}

    def _wordings(self, sample: Sample) -> list[tuple[str, ...]]:
        """A model may give an option by its letter or by its text, where that could mean no other."""
        choices, options = sample.document.choices, sample.document.options
        if not options or len({*choices, *options}) < 2 * len(choices):
            return [(choice,) for choice in choices or self.classes]
        return list(zip(choices, options, strict=True))


class Perplexity:
    """Over the tokens that training would learn, and cut as it cuts a document that is longer than the context."""

    def predict(self, predictor: Predictor, queries: list[Query]) -> list[Prediction]:
        documents = [with_examples(shots, s, s.answers[0]) if shots else s.document for shots, s in queries]
        chunks = [predictor.encoder.chunks(document) for document in documents]
        losses = iter(predictor.losses([chunk for own in chunks for chunk in own]))
        return [
            {"loss": sum(next(losses) for _ in own), "tokens": sum(int(chunk.learned.sum()) for chunk in own)}
            | ({"cut": True} if any(chunk.cuts for chunk in own) else {})
            for own in chunks
        ]

    def score(self, samples: list[Sample], predictions: list[Prediction]) -> dict[str, Metric]:
        sums = np.array([[found["loss"], found["tokens"]] for found in predictions])
        return {
            "perplexity": Metric(sums, lambda s: math.exp(s[0] / s[1])),
            "loss": Metric(sums, lambda s: s[0] / s[1]),
        }


_CAPTION_METRICS = {"cider": scores.cider_d, "bleu": scores.bleu, "exact_match": scores.exact_match}
# From the data's distinct answers, and the way to get a model's.
TASKS: dict[str, Callable[[set[str], Callable[[], Answering]], Task]] = {
    "caption": lambda _, answering: Generate(_CAPTION_METRICS, answering()),
    "vqa": lambda _, answering: Generate({"vqa_accuracy": vqa_accuracy, "anls": scores.anls}, answering()),
    "classify": lambda classes, _: Classify(classes),
    "perplexity": lambda *_: Perplexity(),
}
