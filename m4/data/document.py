"""The one form that all data takes after it is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from m4.errors import UsageError
from m4.processing.images import MAX_PIXELS, image_size, load_image


class BadRecord(UsageError):
    """One record cannot be used. Training skips it, and says so."""


@dataclass(frozen=True)
class Text:
    """Literal text: `<image>` or an end-of-text string in it is only characters."""

    text: str
    learned: bool = True


@dataclass(frozen=True)
class Picture:
    """A picture that is not decoded until it is needed. A callable fetches or makes it."""

    source: Path | bytes | Image.Image | Callable[[], bytes | Image.Image]

    def load(self, max_pixels: int = MAX_PIXELS) -> Image.Image:
        return load_image(self.content(), max_pixels)

    def size(self, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
        """Width and height, upright, from the header alone."""
        return image_size(self.content(), max_pixels)

    def content(self) -> Path | bytes | Image.Image:
        return self.source() if callable(self.source) else self.source


@dataclass(frozen=True)
class Turn:
    """Opens a turn of a chat. The parts up to the next one are what `role` says."""

    role: str


Part = Text | Picture | Turn


@dataclass(frozen=True)
class Document:
    parts: tuple[Part, ...]
    # Where several texts are right for the last part (a picture's captions, a question's answers), all of them.
    answers: tuple[str, ...] = ()
    # The options of a multiple-choice question.
    choices: tuple[str, ...] = ()

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def is_chat(self) -> bool:
        return bool(self.parts) and isinstance(self.parts[0], Turn)

    def check(self, max_pictures: int) -> None:
        if len(self.pictures) > max_pictures:
            raise BadRecord(f"It has {len(self.pictures)} pictures, more than max_pictures={max_pictures}.")
        if not any(isinstance(part, Text) and part.learned and part.text for part in self.parts):
            raise BadRecord("It has no text to learn.")

    def in_epoch(self, epoch: int) -> "Document":
        """Training takes the answers in turn, one in each epoch."""
        if len(self.answers) < 2:
            return self
        return replace(self, parts=(*self.parts[:-1], Text(self.answers[epoch % len(self.answers)])))
