"""Which of a question's choices a model's answer names."""

import re
from string import ascii_uppercase

from m4.data.document import Document

_ANNOUNCEMENT = re.compile(r"\b(?:answer|option|choice)(?:\s+is\b\s*:?|\s*:)\s*", re.IGNORECASE)
_LETTER = re.compile(r"(?:option\s+)?[(\[]?([a-z])(?:[.):\]]+(?:\s+|$)|\s*\n|$)(.*)", re.IGNORECASE | re.DOTALL)
_LABEL = re.compile(r"(?:^|[\s(])([A-Z])[.)]")


def choice_named(answer: str, question: Document) -> int | None:
    """Its number. "B", "(B)", "B. green", "Answer: B" and "green" all name B; "B. red" and "A or B" name none."""
    answer = answer.strip()
    tries = answer, _ANNOUNCEMENT.split(answer.replace("**", ""))[-1].strip()
    return next((number for text in tries if (number := _named(text, question)) is not None), None)


def _named(text: str, question: Document) -> int | None:
    for names in (question.choices, question.options):
        if (number := _place_among(text, names)) is not None:
            return number
    # Without options, the choices were shown under no letters.
    letters = list(ascii_uppercase[: len(question.options)])
    letters = letters if question.choices == question.options else list(question.choices[: len(question.options)])
    if not (found := _LETTER.fullmatch(text)) or found[1].upper() not in letters:
        return None
    number, rest = letters.index(found[1].upper()), found[2].strip()
    if (described := _place_among(rest, question.options)) is not None:
        return number if question.options[described] == question.options[number] else None
    return None if set(_LABEL.findall(rest)) & set(letters) - {letters[number]} else number


def _place_among(text: str, names: tuple[str, ...]) -> int | None:
    """Case and a full stop count only where they tell two names apart."""
    if text in names:
        return names.index(text)
    alike = [number for number, name in enumerate(names) if _plain(name) == _plain(text)]
    return alike[0] if len(alike) == 1 and _plain(text) else None


def _plain(text: str) -> str:
    return " ".join(text.casefold().removesuffix(".").split())
