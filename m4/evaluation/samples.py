"""A document as a question and its right answers, and the prompts that are made of those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from m4.data.dataset import Dataset, Skip
from m4.data.document import Document, Part, Picture, Text, Turn
from m4.data.loader import sample_records
from m4.data.settings import Limits
from m4.errors import UsageError, first_line


@dataclass(frozen=True)
class Sample:
    origin: str
    document: Document

    @property
    def question(self) -> Document:
        """Everything before the last text that is learned."""
        return Document(self.document.parts[: self._last_text + 1]).before_the_answer()

    @property
    def answers(self) -> tuple[str, ...]:
        return self.document.answers or (Document((self.document.parts[self._last_text],)).text.strip(),)

    @property
    def _last_text(self) -> int:
        texts = (index for index, part in enumerate(self.document.parts) if isinstance(part, Text) and part.learned)
        return max(texts, default=len(self.document.parts) - 1)

    def asked(self, prompt: str) -> "Sample":
        """As a chat in which the user says `prompt`: after the question, if there is one."""
        if not self.document.is_chat:
            parts = (Turn("user"), *self.question.parts, Text(prompt, False), Turn("assistant"), Text(self.answers[0]))
        else:
            *before, turn = self.question.parts
            parts = (*before, Text("\n" + prompt, False), turn, Text(self.answers[0]))
        return replace(self, document=replace(self.document, parts=parts))


def read_samples(dataset: Dataset, limits: Limits, limit: int | None, seed: int) -> tuple[list[Sample], list[Skip]]:
    """All of them, or a seeded choice. Captions that share a picture's file become one sample's answers."""
    samples: dict[object, Sample] = {}
    skips = []
    # With a limit, several times as many records are read, since some are bad and some share a picture.
    for address in sample_records(dataset, 10**12 if limit is None or dataset.num_shards == 1 else 10 * limit, seed):
        shard = dataset.shard(address.shard)
        try:
            document = shard.read(address.record)
            document.check(limits.max_pictures, limits.max_characters)
            if not any(isinstance(part, Text) and part.learned for part in document.parts):
                raise UsageError("Its answers are tool calls alone, with no text to score.")
        except UsageError as error:
            skips.append(Skip(shard.origin(address.record), first_line(error)))
            continue
        if document.samples and document.is_chat:
            for number, each in enumerate(document.separate()):
                samples[address, number] = Sample(shard.origin(address.record), each)
            continue
        files = tuple(picture.source for picture in document.pictures if isinstance(picture.source, Path))
        key = files if files and document.answers and not document.is_chat else address
        if earlier := samples.get(key):
            samples[key] = replace(
                earlier, document=replace(earlier.document, answers=earlier.answers + document.answers)
            )
        else:
            samples[key] = Sample(shard.origin(address.record), document)
    return list(samples.values()), skips


def with_examples(examples: Sequence[Sample], query: Sample, answer: str | None) -> Document:
    """The examples answered, as context, and then the query: open, or with this answer to be scored."""
    parts: list[Part] = []
    for example in examples:
        ending = "" if example.document.is_chat else "\n"
        parts += [*example.question.parts, Text(example.answers[0] + ending)]
    context = Document((*parts, *query.question.parts)).as_context().parts
    return Document((*context, *([] if answer is None else [Text(answer)])))


def same_pictures(first: list[Picture], second: list[Picture]) -> bool:
    return (
        bool(first)
        and len(first) == len(second)
        and all(a.stills() == b.stills() for a, b in zip(first, second, strict=True))
    )
