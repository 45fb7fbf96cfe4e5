"""`share_pictures`: a record's captions, or its question and answer pairs, as samples of their own."""

from dataclasses import replace
from itertools import pairwise

from m4.data.document import Document, Picture, Text, Turn


def as_samples(schema: str, documents: list[Document]) -> Document:
    """Of a record's questions, or of its one document."""
    whole = documents[0]
    if schema == "questions":
        samples = documents
    elif whole.is_chat:
        samples = _exchanges(whole)
        if samples and whole.choices:
            samples[-1] = replace(whole, parts=samples[-1].parts)
    else:
        samples = [] if whole.choices else [Document((*whole.parts[:-1], Text(each))) for each in whole.answers]
    return replace(whole, parts=samples[0].parts, samples=tuple(samples)) if samples else whole


def _exchanges(chat: Document) -> list[Document]:
    """Each has the system prompt and the images. A chat with an image after its first question stays whole."""
    parts = chat.parts
    starts = [index for index, part in enumerate(parts) if isinstance(part, Turn) and part.role == "user"]
    if len(starts) < 2 or Document(parts[: starts[0]]).images or Document(parts[starts[1] :]).images:
        return []
    opening = *parts[: starts[0] + 1], *chat.images
    said = (
        [part for part in parts[start + 1 : end] if not isinstance(part, Picture)]
        for start, end in pairwise([*starts, len(parts)])
    )
    return [sample for sample in (Document((*opening, *own)) for own in said) if sample.has_learned]
