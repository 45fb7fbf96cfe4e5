"""Finding the files of a pretrained model, in a folder or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from m4.compat.transformers import special_float
from m4.errors import Outage, UsageError, first_line, is_passing, suggestion
from m4.hub.snapshot import Snapshot, snapshot_of

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# These name a place within one repository, and mean nothing in another.
PINS = ("revision", "subfolder")
_DROPOUT = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter_noise")
# This one also decides how Phi-MoE weighs its experts in evaluation.
_NO_DROPOUT = {("phimoe", "router_jitter_noise")}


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
            kind = Outage if is_passing(error) else UsageError
            raise kind(f"Cannot read {what} of {self.name!r}: {first_line(error)}") from error

    def file(self, filename: str) -> Path | None:
        """None if there is no such file. One that cannot be reached is an error."""
        with self.reading(filename):
            if self._snapshot:
                return self._snapshot.file(self._within(filename), self.options)
            return path if (path := Path(self.name, self._within(filename))).is_file() else None

    def folder(self, *patterns: str) -> str:
        """A local one with all of these files that exist. Given that, a library cannot take an outage for a gap."""
        if not self._snapshot:
            return str(Path(self.name, self._within("")))
        with self.reading("the files"):
            self._snapshot.fetch(map(self._within, patterns), self.options)
        return str(self._snapshot.folder(self.options) / self._within(""))

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.file(filename)
        with self.reading(filename):
            return json.loads(path.read_text("utf-8"), object_hook=special_float) if path else None

    def config(self) -> PreTrainedConfig:
        if self.file("config.json") is None:
            raise UsageError(f"{self.name!r} has no config.json. Name a folder or hub id that holds a saved model.")
        with self.reading("the config"):
            config = AutoConfig.from_pretrained(self.folder(), trust_remote_code=False)
        config.name_or_path = self.name
        return config

    @property
    def commit(self) -> str | None:
        """None for a folder."""
        return self._snapshot.commit if self._snapshot else None

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        if Path(self.name).is_dir():
            return None
        if not re.fullmatch(r"([\w-][\w.-]*/)?[\w.-]+", self.name):
            raise UsageError(f"{self.name!r} is not a folder here, nor the name of a repository on the hub.")
        try:
            return snapshot_of(self.name, self.options)
        except UsageError as error:
            raise type(error)(f"{self.name!r} is not a folder here and was sought on the hub. {error}") from error

    def _within(self, filename: str) -> str:
        return PurePosixPath(self.options.get("subfolder") or "", filename).as_posix()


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
        if (
            isinstance(value, float)
            and _DROPOUT.search(key)
            and key not in keep
            and (config.model_type, key) not in _NO_DROPOUT
        ):
            setattr(config, key, 0.0)
