"""Finding the files of a pretrained model, in a folder or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from m4.errors import UsageError, first_line, suggestion

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# These name a place within one repository, and mean nothing in another.
PINS = ("revision", "subfolder")
_DROPOUT = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter_noise")


def take_hub_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the keywords that say where files come from."""
    return {name: keywords.pop(name) for name in HUB_OPTIONS if name in keywords}


@dataclass(frozen=True)
class Source:
    name: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turn a library's failure to read from here into one line."""
        try:
            yield
        except UsageError:
            raise
        except (OSError, ValueError) as error:
            where = "" if Path(self.name).is_dir() else ", which is not a folder here and was sought on the hub"
            raise UsageError(f"Cannot read {what} of {self.name!r}{where}: {first_line(error)}") from error

    def file(self, filename: str) -> Path | None:
        with self.reading(filename):
            found = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **self.options)
        return Path(found) if found else None

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.file(filename)
        with self.reading(filename):
            return json.loads(path.read_text("utf-8")) if path else None

    def config(self) -> PreTrainedConfig:
        if self.file("config.json") is None:
            raise UsageError(f"{self.name!r} has no config.json. Name a folder or hub id that holds a saved model.")
        with self.reading("the config"):
            return AutoConfig.from_pretrained(self.name, trust_remote_code=False, **self.options)


def located(name: str, params: dict[str, Any], options: dict[str, Any]) -> tuple[Source, dict[str, Any]]:
    """Split a backbone's params into where it comes from and the rest."""
    rest = dict(params)
    return Source(name, options | take_hub_options(rest)), rest


def changed_config(config: PreTrainedConfig, changes: dict[str, Any], setting: str) -> PreTrainedConfig:
    for key in changes:
        if not hasattr(config, key):
            raise UsageError(f"{setting}: {type(config).__name__} has no {key!r}.{suggestion(key, config.to_dict())}")
    config.update(changes)
    return config


def described_config(params: dict[str, Any], backbone: str) -> PreTrainedConfig:
    """The config of a backbone that has no name, and so random weights."""
    if "model_type" not in params:
        raise UsageError(f"Set {backbone}_name to a hub id or a folder.")
    try:
        return AutoConfig.for_model(**params)
    except ValueError as error:
        raise UsageError(f"{backbone}_params: {first_line(error)[:200]}") from error


def switch_off_dropout(config: PreTrainedConfig, keep: dict[str, Any]) -> None:
    for key, value in config.to_dict().items():
        if isinstance(value, float) and _DROPOUT.search(key) and key not in keep:
            setattr(config, key, 0.0)
