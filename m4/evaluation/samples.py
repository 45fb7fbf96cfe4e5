"""A document as a question and its right answers, and the prompts that are made of those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from m4.data.document import Document, Part, Picture, Text, Turn
from m4.data.settings import Limits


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
    def answers_in_words(self) -> tuple[str, ...]:
        """An option's text in place of its letter."""
        texts = dict(zip(self.document.choices, self.document.options, strict=False))
        return tuple(texts.get(answer, answer) for answer in self.answers)

    @property
    def _last_text(self) -> int:
        texts = (index for index, part in enumerate(self.document.parts) if isinstance(part, Text) and part.learned)
        return max(texts, default=len(self.document.parts) - 1)

    def asked(self, prompt: str) -> "Sample":
        """As a chat in which the user says `prompt`: after the question, if there is one."""
        if not self.document.is_chat:
            asked = Text("\n" * bool(self.question.text) + prompt, False)
            parts = (Turn("user"), *self.question.parts, asked, Turn("assistant"), Text(self.answers[0]))
        else:
            *before, turn = self.question.parts
            parts = (*before, Text("\n" + prompt, False), turn, Text(self.answers[0]))
        return replace(self, document=replace(self.document, parts=parts))


def with_examples(examples: Sequence[Sample], query: Sample, answer: str | None) -> Document:
    """The examples answered, as context, and then the query: open, or with this answer to be scored."""
    parts: list[Part] = []
    for example in examples:
        ending = "" if example.document.is_chat else "\n"
        parts += [*example.question.parts, Text(example.answers[0] + ending)]
    context = Document((*parts, *query.question.parts)).as_context().parts
    return Document((*context, *([] if answer is None else [Text(answer)])))


def same_images(first: list[Picture], second: list[Picture], limits: Limits) -> bool:
    bounds = limits.max_pixels, limits.max_video_seconds
    return (
        bool(first)
        and len(first) == len(second)
        and all(a.stills(*bounds) == b.stills(*bounds) for a, b in zip(first, second, strict=True))
    )
