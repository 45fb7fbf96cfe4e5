"""`share_pictures`: a record's captions, or its question and answer pairs, as samples of their own."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from m4.data.document import Document, Picture, Text, Turn
from m4.data.readers.record import Fields
from m4.data.readers.schemas import SCHEMAS, each_question
from m4.errors import UsageError


def sharing(schema: str, path: str) -> Callable[[Fields], Document]:
    if schema in ("text", "interleaved", "mmc4"):
        raise UsageError(f"share_pictures is for captions and questions, but {path} is read as {schema}.")

    def read(fields: Fields) -> Document:
        if schema == "questions":
            samples = each_question(fields)
            return replace(samples[0], samples=tuple(samples))
        whole = SCHEMAS[schema](fields)
        samples = (
            _exchanges(whole)
            if whole.is_chat
            else [Document((*whole.parts[:-1], Text(each))) for each in whole.answers]
        )
        return replace(whole, parts=samples[0].parts, samples=tuple(samples)) if samples else whole

    return read


def _exchanges(chat: Document) -> list[Document]:
    """Each has the system prompt and the pictures. A chat with a picture after its first question stays whole."""
    parts = chat.parts
    starts = [index for index, part in enumerate(parts) if isinstance(part, Turn) and part.role == "user"]
    if len(starts) < 2 or Document(parts[: starts[0]]).pictures or Document(parts[starts[1] :]).pictures:
        return []
    opening = *parts[: starts[0] + 1], *chat.pictures
    said = (
        [part for part in parts[start + 1 : end] if not isinstance(part, Picture)]
        for start, end in pairwise([*starts, len(parts)])
    )
    return [sample for sample in (Document((*opening, *own)) for own in said) if sample.has_learned]
