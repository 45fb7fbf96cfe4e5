"""A model's answers for a whole data set, written as they come, so that the work can go on after a stop."""

import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from m4 import files, ownership
from m4.data.dataset import Dataset, Shard
from m4.data.document import Document, Part, Picture, Text, Turn
from m4.errors import UsageError, first_line
from m4.evaluation.predictor import Predictor
from m4.models.language.tokens import IMAGE
from m4.progress import progress_bar

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Asking:
    prompt: str = ""
    chat: bool = False
    max_new_tokens: int = 64
    temperature: float = 0
    num_beams: int = 1
    seed: int = 0

    @property
    def options(self) -> dict[str, Any]:
        """For `generate`."""
        sampling = {"temperature": self.temperature} if self.temperature else {}
        return {
            "max_new_tokens": self.max_new_tokens,
            "num_beams": self.num_beams,
            "do_sample": bool(sampling),
            **sampling,
        }

    def about(self, record: Document) -> Document:
        """A record's own prompt, with ours after it."""
        parts = list(record.before_the_answer().parts)
        if record.is_chat:
            return Document((*parts[:-1], *([Text("\n" + self.prompt, False)] if self.prompt else []), parts[-1]))
        first, *others = (Text(text, False) for text in self.prompt.split(IMAGE))
        pictures = [part for part in parts if isinstance(part, Picture)]
        if others and len(others) != len(pictures):
            raise UsageError(f"It has {len(pictures)} pictures for the {len(others)} {IMAGE} in the prompt.")
        own: list[Part] = [part for part in parts if not (others and isinstance(part, Picture))]
        placed = [part for pair in zip(pictures, others, strict=False) for part in pair]
        asked = [part for part in (*own, first, *placed) if not isinstance(part, Text) or part.text]
        return Document((Turn("user"), *asked, Turn("assistant")) if self.chat else tuple(asked))


def write_answers(predictor: Predictor, dataset: Dataset, out: Path, asking: Asking, batch_size: int) -> None:
    """Each line has `origin` and `text`. For a bad record `text` is null, and `error` says why."""
    origins = {shard.origin(index) for shard, index in _places(dataset)}
    done = _resumed(out, origins, asdict(asking) | {"model": _fingerprint(predictor)})
    logger.info(
        "%s records, read as %s; %s are answered already.", f"{len(origins):,}", dataset.format, f"{len(done):,}"
    )
    left, bad = ((shard, index) for shard, index in _places(dataset) if shard.origin(index) not in done), []
    with (
        out.open("a", encoding="utf-8", errors="backslashreplace") as file,
        progress_bar(len(origins), len(done)) as bar,
    ):
        while group := list(islice(left, batch_size)):
            torch.manual_seed(asking.seed + len(done))
            lines = _answered(predictor, group, asking)
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            file.flush()
            done |= {line["origin"] for line in lines}
            bad += [line for line in lines if "error" in line]
            bar.update(len(lines))
    if bad:
        problem = f"{len(bad)} records have no answer, such as {bad[0]['origin']}: {bad[0]['error']}"
        if len(bad) == len(origins):
            raise UsageError(problem)
        logger.warning(problem)


def _places(dataset: Dataset) -> Iterator[tuple[Shard, int]]:
    for shard in map(dataset.shard, range(dataset.num_shards)):
        yield from ((shard, index) for index in range(len(shard)))


def _answered(predictor: Predictor, group: list[tuple[Shard, int]], asking: Asking) -> list[dict[str, Any]]:
    try:
        texts = predictor.generate([asking.about(shard.read(index)) for shard, index in group], **asking.options)
    except UsageError as error:
        if len(group) > 1:
            return [line for place in group for line in _answered(predictor, [place], asking)]
        return [{"origin": group[0][0].origin(group[0][1]), "text": None, "error": first_line(error)}]
    return [
        {"origin": shard.origin(index), "text": text.strip()} for (shard, index), text in zip(group, texts, strict=True)
    ]


def _resumed(out: Path, origins: set[str], settings: dict[str, Any]) -> set[str]:
    """The records that `out` has answers for. A file that holds anything else is left alone."""
    note = out.with_name(f".{out.name}.settings")
    ownership.claim_output(out, partial(_are_answers, origins), "answers for this data")
    lines = (out.read_bytes() if out.exists() else b"").split(b"\n")[:-1]
    rows = [json.loads(line) for line in lines]
    before = json.loads(note.read_bytes()) if rows and note.exists() else settings
    if changed := [name for name, value in settings.items() if before.get(name) != value]:
        raise UsageError(
            f"The answers in {out} were made with another {changed[0]}. Remove it, or choose another --out."
        )
    files.write_text(note, json.dumps(settings))
    with out.open("ab") as file:
        file.truncate(sum(len(line) + 1 for line in lines))
    return {row["origin"] for row in rows}


def _are_answers(origins: set[str], content: bytes) -> bool:
    *lines, torn = content.split(b"\n")
    try:
        rows = [json.loads(line) for line in lines]
        fit = all(row["origin"] in origins and row.keys() <= {"origin", "text", "error"} for row in rows)
    except (ValueError, KeyError, TypeError):
        return False
    return fit and b'{"origin": "'.startswith(torn[:12])


def _fingerprint(predictor: Predictor) -> str:
    """A few values of every weight, rounded so that the device makes no difference."""
    values = (weight.flatten()[:64].bfloat16().tolist() for weight in predictor.model.parameters())
    return hashlib.sha256(repr([*values, predictor.encoder.processor.image_settings]).encode()).hexdigest()
