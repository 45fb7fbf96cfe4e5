"""A stored run may have whole URLs in its files. These read such files without the secrets."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from m4 import safe_yaml
from m4.urls import MARK, Url, public_values, urls_among, urls_in

_BY_SOURCE = ("sources", "val_sources")
# What may be left of a URL after its last slash: a query, a user part, or the end of a query that had a slash in it.
_QUERY = re.compile(r"\?(?=[\w%-]+=|[\w%-]{8,}$)")
_USER_OR_QUERYS_END = re.compile(r"^[^@\s]*:[^@\s]*@|^\S*&[\w-]+=|^[\w%+-]+(=|%3D)$", re.IGNORECASE)


class OldSecrets:
    """A source was named by all that followed its URL's last slash. The run's config says which names those are."""

    def __init__(self, run_folder: Path) -> None:
        self._config = run_folder / "config.yaml"
        self._names: dict[str, str] | None = None

    def line(self, line: dict[str, Any]) -> dict[str, Any]:
        """Of the metrics, or of the skipped records."""
        for key in _BY_SOURCE:
            if isinstance(line.get(key), dict):
                names = [self.name(name) for name in line[key]]
                names = [name if names.count(name) == 1 else f"{name}#{index}" for index, name in enumerate(names)]
                line = line | {key: dict(zip(names, line[key].values(), strict=True))}
        return line | {key: _message(line[key]) for key in ("origin", "reason") if isinstance(line.get(key), str)}

    def training(self, summary: dict[str, Any]) -> dict[str, Any]:
        """What `training.json` holds."""
        sources = [source | {"name": self.name(str(source["name"]))} for source in summary.get("data", ())]
        return summary | {"data": sources} if sources else summary

    def state(self, state: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's `state.json`. What users' callbacks keep there is theirs."""
        state = state | {"identity": public_values(state["identity"])}
        if unwritten := state.get("callbacks", {}).get("RunLog.0"):
            state["callbacks"] = state["callbacks"] | {"RunLog.0": [[file, self.line(row)] for file, row in unwritten]}
        return state

    def file(self, path: Path) -> bytes | None:
        """The content of a run's or a model's file without its secrets. None if it has none, or is not ours."""
        with suppress(ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError):
            if path.name == "config.yaml":
                config = safe_yaml.load(path.read_bytes(), str(path))
                public = public_values(config)
                return None if public == config else yaml.safe_dump(public, sort_keys=False).encode()
            if path.name in ("metrics.jsonl", "skipped.jsonl"):
                # A killed run may have left half of a line.
                rows = [row for row in path.read_bytes().split(b"\n")[:-1] if row[:1] + row[-1:] == b"{}"]
                lines = list(map(json.loads, rows))
                public = list(map(self.line, lines))
                return None if public == lines else "".join(json.dumps(line) + "\n" for line in public).encode()
            if path.name in ("training.json", "state.json"):
                values = json.loads(path.read_bytes())
                public = self.state(values) if path.name == "state.json" else self.training(values)
                return None if public == values else json.dumps(public).encode()
        return None

    def name(self, old: str) -> str:
        stem, number = re.fullmatch(r"(.*?)(#\d+)?", old, re.DOTALL).groups("")  # type: ignore[union-attr]
        if stem in self._known_names():
            return self._known_names()[stem] + number
        if _QUERY.search(stem):
            return Url(f"https://host/{stem}").short_name + number
        return MARK + number if _USER_OR_QUERYS_END.search(stem) else old

    def _known_names(self) -> dict[str, str]:
        if self._names is None:
            found: list[Url] = []
            with suppress(OSError, ValueError, yaml.YAMLError):
                if b"://" in (content := self._config.read_bytes()):
                    found = [url for _, url in urls_among(safe_yaml.load(content, str(self._config)))]
            self._names = {url.private.rstrip("/").rpartition("/")[2]: url.short_name for url in found}
        return self._names


def _message(text: str) -> str:
    """A library's words after a URL may quote a piece of it."""
    for url in urls_in(text):
        text = url.hidden_in(text)
    return text
