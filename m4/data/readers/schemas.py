"""What a record means: a function for each layout, from a record's fields to a `Document`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from m4.data.document import BadRecord, Document, Part, Picture, Text, Turn
from m4.data.readers.fields import PictureFinder, field_name
from m4.data.readers.table import Record
from m4.errors import UsageError
from m4.processing.chat import content_of

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("user", "assistant", "system", "developer", "tool", "function", "ipython")}


@dataclass(frozen=True)
class Fields:
    """A record's values by role."""

    record: Record
    columns: dict[str, str]
    finder: PictureFinder

    def get(self, role: str) -> Any:
        return next((value for key, value in self.record.items() if field_name(key) == self.columns.get(role)), None)

    def need(self, role: str) -> Any:
        value = self.get(role)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            raise BadRecord(f"It has no {self.columns.get(role, role)}.")
        return value

    def listed(self, role: str) -> list[Any]:
        value = self.need(role)
        if not isinstance(value, list):
            raise BadRecord(f"Its {self.columns[role]} is a {type(value).__name__}, not a list.")
        return value

    def strings(self, role: str) -> tuple[str, ...]:
        """One or several, each stripped."""
        value = self.need(role)
        entries = [_unwrapped(entry) for entry in (value if isinstance(value, list) else [value])]
        strings = tuple(filter(None, (_string(entry).strip() for entry in entries)))
        if not strings:
            raise BadRecord(f"Its {self.columns[role]} is empty.")
        return strings

    def pictures(self) -> list[Picture]:
        return self.finder.all_in(self.get("images") or self.get("image"))


def _unwrapped(entry: Any) -> Any:
    return entry.get("answer", entry.get("raw", entry)) if isinstance(entry, dict) else entry


def _string(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"{value!r:.60} stands where text should.")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise BadRecord("Its text has half of a surrogate pair.") from None
    return str(value)


def pair(fields: Fields) -> Document:
    captions = fields.strings("text")
    pictures = fields.finder.all_in(fields.need("image"))
    if not pictures:
        raise BadRecord("It has no picture.")
    return Document((*pictures, Text(captions[0])), answers=captions)


def plain_text(fields: Fields) -> Document:
    return Document((Text(_string(fields.need("text"))),))


def interleaved(fields: Fields) -> Document:
    texts = fields.listed("texts")
    images = fields.listed("images") if fields.get("images") else [None] * len(texts)
    if len(texts) != len(images):
        raise BadRecord(f"It has {len(texts)} texts and {len(images)} images; the lists must run in parallel.")
    parts: list[Part] = []
    for position, (text, image) in enumerate(zip(texts, images, strict=True), 1):
        if text and image:
            raise BadRecord(f"Position {position} has both a text and an image; one of them must be null.")
        if image:
            parts.append(fields.finder.one(image))
        elif text:
            # Texts that lost the picture between them would otherwise run into one word.
            parts.append(Text(("\n" if parts and isinstance(parts[-1], Text) else "") + _string(text)))
    return Document(tuple(parts))


def question(fields: Fields) -> Document:
    choices = fields.strings("choices") if fields.get("choices") else ()
    answer = fields.need("answer")
    if choices and isinstance(answer, int):
        if not 0 <= answer < len(choices):
            raise BadRecord(f"Its answer is choice {answer} of {len(choices)}.")
        answers: tuple[str, ...] = (choices[answer],)
    else:
        answers = fields.strings("answer")
    asked = Text(fields.strings("question")[0], learned=False)
    return Document((Turn("user"), *fields.pictures(), asked, Turn("assistant"), Text(answers[0])), answers, choices)


def llava(fields: Fields) -> Document:
    """`<image>` in a question is where a picture goes."""
    messages = []
    for message in _objects(fields.listed("conversations")):
        role = role_of(message.get("from", message.get("role")))
        text = _string(message.get("value", message.get("content")))
        messages.append({"role": role, "content": text if role == "assistant" else content_of(text)})
    return _chat(messages, fields, needs_placeholders=True)


def cauldron(fields: Fields) -> Document:
    exchanges = _objects(fields.listed("texts"))
    messages = [{"role": role, "content": turn.get(role)} for turn in exchanges for role in ("user", "assistant")]
    return _chat(messages, fields)


def messages(fields: Fields) -> Document:
    return _chat(_objects(fields.listed("messages")), fields)


def prompt_completion(fields: Fields) -> Document:
    prompt, completion = fields.need("prompt"), fields.need("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return Document((*fields.pictures(), Text(_string(prompt), learned=False), Text(_string(completion))))
    context = _objects(fields.listed("prompt"))
    return _chat(context + _objects(fields.listed("completion")), fields, first_learned=len(context))


def _objects(entries: list[Any]) -> list[Record]:
    if not all(isinstance(entry, dict) for entry in entries):
        raise BadRecord("One of its turns is not an object.")
    return entries


def role_of(name: Any) -> str:
    """An unknown one is refused: it may be a misspelt assistant, whose answers would go unlearned."""
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise BadRecord(f"A turn's role is {name!r:.60}, not one of {', '.join(_ROLES)}.")
    return role


def _chat(turns: list[Record], fields: Fields, needs_placeholders: bool = False, first_learned: int = 0) -> Document:
    """Placeholders take the record's pictures in order. Without any, the pictures open the user's first turn."""
    parts: list[Part | None] = []
    for number, turn in enumerate(turns):
        role, content = role_of(turn.get("role")), turn.get("content")
        parts.append(Turn(role))
        for entry in _objects(content) if isinstance(content, list) else [{"type": "text", "text": content}]:
            if entry.get("type") in ("image", "image_url"):
                own = next((entry[key] for key in ("image", "path", "url", "image_url") if entry.get(key)), None)
                parts.append(fields.finder.one(own) if own else None)
            elif entry.get("type") != "text":
                raise BadRecord(f"It has content of type {entry.get('type')!r}; only text and image can be used.")
            elif text := _string(entry.get("text")):
                parts.append(Text(text, learned=role == "assistant" and number >= first_learned))
    pictures, placeholders = fields.pictures(), sum(part is None for part in parts)
    if not placeholders and not needs_placeholders and Turn("user") in parts:
        first = parts.index(Turn("user")) + 1
        parts[first:first] = [None] * len(pictures)
    elif placeholders != len(pictures):
        raise BadRecord(f"It has {placeholders} image placeholders for {len(pictures)} pictures.")
    if not any(isinstance(part, Text) and part.learned for part in parts):
        raise BadRecord("It has no answer from the assistant.")
    remaining = iter(pictures)
    return Document(tuple(part or next(remaining) for part in parts))


SCHEMAS: dict[str, Callable[[Fields], Document]] = {
    "pairs": pair,
    "text": plain_text,
    "interleaved": interleaved,
    "questions": question,
    "llava": llava,
    "cauldron": cauldron,
    "messages": messages,
    "prompt_completion": prompt_completion,
}


def detect_schema(records: list[Record], columns: dict[str, str], mapped: dict[str, str], origin: str) -> str:
    roles = columns.keys()
    if "text" not in mapped:
        if "conversations" in roles:
            return "llava"
        if "messages" in roles:
            return "messages"
        if roles >= {"prompt", "completion"}:
            return "prompt_completion"
        if "texts" in roles:
            lists = [value for r in records for key, value in r.items() if field_name(key) == columns["texts"]]
            entries = [entry for texts in lists if isinstance(texts, list) for entry in texts]
            return "cauldron" if any(isinstance(entry, dict) for entry in entries) else "interleaved"
        if roles >= {"question", "answer"}:
            return "questions"
    if "text" in roles:
        return "pairs" if "image" in roles else "text"
    found = sorted({key for record in records for key in record})
    raise UsageError(f"Cannot tell which field of {origin} is the text: it has {found}. Set columns: {{text: NAME}}.")
