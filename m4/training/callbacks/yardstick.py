"""What a validation metric is measured on. Values that were measured on different things cannot be compared."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from m4.data.dataset import Dataset
from m4.data.settings import Limits
from m4.data.source import SourceSettings
from m4.training.config.settings import RunSettings

# A source is known by its content, wherever it lies, and its weights are for training.
_BESIDE_THE_POINT = {"path", "image_root", "revision", "name", "weight", "loss_weight"}
_LIMITS = [f"data.{name}" for name in Limits.model_fields if name.startswith("max_")]


def yardstick_of(run: RunSettings, validation: list[Dataset]) -> str:
    """A hash of what decides the watched metric, apart from the model."""
    if not (keys := _deciding_keys(run)):
        return ""
    changed = {
        f"{section}.{name}": value
        for section in ("data", "train")
        for name, value in getattr(run, section).model_dump(exclude_defaults=True).items()
    }
    settings = {key: changed[key] for key in keys if key in changed}
    settings["data.validation"] = [_source(*pair) for pair in zip(run.data.validation, validation, strict=True)]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def is_decided_by_any(run: RunSettings, dotted_keys: Iterable[str]) -> bool:
    return any(".".join(key.split(".")[:2]) in _deciding_keys(run) for key in dotted_keys)


def _deciding_keys(run: RunSettings) -> list[str]:
    if run.train.watched_metric in run.train.task_metrics:
        return ["data.validation", *_LIMITS, "train.validation_task", "train.validation_task_samples"]
    if run.train.watched_metric.startswith("val_"):
        return ["data.validation", *_LIMITS, "data.validation_documents"]
    return []


def _source(source: SourceSettings, dataset: Dataset) -> list[Any]:
    content = [dataset.fingerprint(), dataset.whole_hash()]
    return [content, source.model_dump(exclude=_BESIDE_THE_POINT, exclude_defaults=True)]
