"""One evaluation: the samples dealt to the ranks, predicted with their own pictures and with others'."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from m4.data.blind import swap_pictures
from m4.data.dataset import Dataset, Skip
from m4.data.encoding import DocumentEncoder
from m4.data.lane import describe_skips
from m4.data.settings import EncodingSettings, Limits
from m4.distributed import ranks
from m4.errors import UsageError, first_line
from m4.evaluation.predictor import Predictor
from m4.evaluation.samples import Sample, read_samples
from m4.evaluation.shots import Shots
from m4.evaluation.stock import predictor_for
from m4.evaluation.tasks import TASKS, Generate, Prediction, Task
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    task: str
    shots: int = 0
    by_similarity: bool = False
    prompt: str | None = None
    limit: int | None = None
    support_limit: int = 2000
    batch_size: int = 8
    max_new_tokens: int | None = None
    seed: int = 0
    # False has every rank predict all samples.
    dealt: bool = True
    limits: Limits = field(default_factory=Limits)

    def run(
        self, model: VLOOMForCausalLM, processor: VLOOMProcessor, data: Dataset, support: Dataset | None = None
    ) -> tuple[dict[str, Any], list[Prediction]]:
        """The scores and each sample's prediction. Every rank calls this."""
        predictor = predictor_for(model, processor, self._settings(model))
        everything, samples, skips = self._read(data, self.limit, predictor.encoder)
        pool = self._read(support or data, self.support_limit, predictor.encoder)[1] if self.shots else []
        if any(example.document.is_chat != samples[0].document.is_chat for example in pool):
            raise UsageError("The data and the support set must both be chats or questions, or neither.")
        _warn_of_another_form(getattr(model.config, "prompt_form", None), samples)
        task = TASKS[self.task](everything, self.max_new_tokens)
        shots = Shots(pool, self.shots, self.by_similarity, predictor, self.seed)

        predictions = self._predict(task, predictor, shots, samples, samples)
        report: dict[str, Any] = {"task": self.task, "samples": len(samples), "shots": self.shots}
        report |= self._scores(task, samples, predictions, "") | {"blind_metrics": {}, "blind_intervals": {}}
        blind: list[Prediction] = [{}] * len(samples)
        if swapped := swap_pictures([sample.document for sample in samples], self.seed):
            others = [replace(sample, document=document) for sample, document in zip(samples, swapped, strict=True)]
            blind = self._predict(task, predictor, shots, samples, others)
            report |= self._scores(task, samples, blind, "blind_")
        rows = [
            {"origin": sample.origin, "answers": sample.answers, **own, **{f"blind_{k}": v for k, v in twin.items()}}
            for sample, own, twin in zip(samples, predictions, blind, strict=True)
        ]
        return report | {"skipped": len(skips), "problems": [skip.as_json() for skip in skips]}, rows

    def scorer(self, predictor: Predictor, data: Dataset) -> Callable[[], dict[str, float]]:
        """For a model that goes on changing. The samples are read once, and there are no shots and no blind scores."""
        predictor = predictor.with_settings(self._settings(predictor.model))
        everything, samples, _ = self._read(data, self.limit, predictor.encoder)
        task, shots = TASKS[self.task](everything, self.max_new_tokens), Shots([], 0, False, predictor, self.seed)
        if isinstance(task, Generate):
            # A missing extra shows now.
            task.score(samples[:1], [{"prediction": ""}])

        def score() -> dict[str, float]:
            metrics = task.score(samples, self._predict(task, predictor, shots, samples, samples))
            return {name: metric.value for name, metric in metrics.items()}

        return score

    def _settings(self, model: Any) -> EncodingSettings:
        positions = getattr(model.config.text_config, "max_position_embeddings", None) or 2048
        limits = self.limits.model_dump(include=set(Limits.model_fields))
        return EncodingSettings(**limits, seq_len=positions, fast_jpeg=False)

    def _read(
        self, data: Dataset, limit: int | None, encoder: DocumentEncoder
    ) -> tuple[list[Sample], list[Sample], list[Skip]]:
        """What was read, the usable samples chosen from it, and the bad records."""

        def problem(sample: Sample) -> Skip | None:
            try:
                for picture in sample.document.pictures:
                    picture.stills(encoder.settings.max_pixels, encoder.settings.max_video_seconds)
                encoder.pieces(sample.document)
            except UsageError as error:
                return Skip(sample.origin, first_line(error))
            return None

        everything, skips = read_samples(data, encoder.settings, limit, self.seed)
        numbers = np.sort(np.random.default_rng(self.seed).permutation(len(everything))[:limit])
        chosen = [everything[n] if self.prompt is None else everything[n].asked(self.prompt) for n in numbers]
        with ThreadPoolExecutor() as threads:
            mine = list(threads.map(problem, chosen[ranks.rank() :: ranks.world_size()]))
        problems = ranks.interleaved(ranks.gather(mine))
        skips += filter(None, problems)
        if all(problems):
            raise UsageError(f"The data has no usable sample.{describe_skips(skips)}")
        if skips:
            logger.warning("%d records are skipped:%s", len(skips), describe_skips(skips))
        return everything, [sample for sample, bad in zip(chosen, problems, strict=True) if not bad], skips

    def _predict(
        self, task: Task, predictor: Predictor, shots: Shots, originals: list[Sample], samples: list[Sample]
    ) -> list[Prediction]:
        def my_share() -> list[Prediction]:
            numbers, found = (
                range(ranks.rank(), len(samples), ranks.world_size()) if self.dealt else range(len(samples)),
                [],
            )
            for first in range(0, len(numbers), self.batch_size):
                batch = numbers[first : first + self.batch_size]
                queries = [(shots.choose(originals[n], samples[n], n), samples[n]) for n in batch]
                for (examples, _), prediction in zip(queries, task.predict(predictor, queries), strict=True):
                    found.append(prediction | ({"shots": [example.origin for example in examples]} if examples else {}))
            return found

        return ranks.interleaved(ranks.on_each(my_share)) if self.dealt else my_share()

    def _scores(self, task: Task, samples: list[Sample], predictions: list[Prediction], prefix: str) -> dict[str, Any]:
        metrics = task.score(samples, predictions)
        return {
            f"{prefix}metrics": {name: metric.value for name, metric in metrics.items()},
            f"{prefix}intervals": {name: metric.interval(self.seed) for name, metric in metrics.items()},
        }


def _warn_of_another_form(trained_on: str | None, samples: list[Sample]) -> None:
    chats = any(sample.document.is_chat for sample in samples)
    if trained_on == "chat" and not chats:
        logger.warning("The model was trained on chats, and these samples are not chats. Add --prompt to ask in one.")
    elif trained_on == "plain" and chats:
        logger.warning("The model was trained on plain captions, and these samples are chats, so it may score poorly.")
