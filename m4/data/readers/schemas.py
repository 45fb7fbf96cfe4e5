"""What a record means: a function for each layout, from a record's fields to a `Document`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from m4.data.document import BadRecord, Document, Part, Picture, Text
from m4.data.readers.chats import chat
from m4.data.readers.record import Fields, is_empty, objects, string, unquoted
from m4.data.readers.table import Record
from m4.errors import UsageError


def pair(fields: Fields) -> Document:
    captions = fields.strings("text")
    pictures = [*fields.finder.all_in(fields.get("image")), *map(fields.finder.video, fields.video_values())]
    if not pictures:
        raise BadRecord(f"It has no {fields.columns.get('image') or fields.columns.get('video', 'image')}.")
    return Document((*pictures, Text(captions[0])), answers=captions)


def plain_text(fields: Fields) -> Document:
    return Document((Text(string(fields.need("text"))),))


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
            parts.append(Text(("\n" if parts and isinstance(parts[-1], Text) else "") + string(text)))
    return Document(tuple(parts))


def question(fields: Fields) -> Document:
    """Several are asked in turn."""
    first, *others = each_question(fields)
    later = [part for other in others for part in other.parts if not isinstance(part, Picture)]
    return Document((*first.parts, *later), others[-1].answers) if others else first


def each_question(fields: Fields) -> list[Document]:
    questions, answers = fields.need("question"), fields.need("answer")
    if not (isinstance(questions, list) and isinstance(answers, list) and len(questions) == len(answers) > 1):
        return [_question(fields)]
    names = fields.columns["question"], fields.columns["answer"]
    pairs = zip(questions, answers, strict=True)
    return [_question(replace(fields, record=fields.record | dict(zip(names, pair, strict=True)))) for pair in pairs]


def _question(fields: Fields) -> Document:
    choices = fields.strings("choices") if fields.get("choices") else ()
    answer = fields.need("answer")
    if choices and isinstance(answer, int):
        if not 0 <= answer < len(choices):
            raise BadRecord(f"Its answer is choice {answer} of {len(choices)}.")
        answers: tuple[str, ...] = (choices[answer],)
    else:
        answers = fields.strings("answer")
    asked = fields.strings("question")[0]
    return Document(chat(_as_messages([{"user": asked, "assistant": answers[0]}]), fields).parts, answers, choices)


def llava(fields: Fields) -> Document:
    return chat(_as_messages(fields.listed("conversations")), fields, always_tags=True)


def cauldron(fields: Fields) -> Document:
    return chat(_as_messages(fields.listed("texts")), fields)


def messages(fields: Fields) -> Document:
    return chat(_as_messages(fields.listed("messages")), fields)


def alpaca(fields: Fields) -> Document:
    asked = "\n".join(string(text) for text in map(fields.get, ("instruction", "input")) if not is_empty(text))
    history = [] if is_empty(unquoted(fields.get("history"))) else fields.listed("history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord(f"Its {fields.columns['history']} is not a list of [question, answer] pairs.")
    pairs = [*history, (asked or fields.need("instruction"), fields.need("output"))]
    return chat(_as_messages([{"user": user, "assistant": assistant} for user, assistant in pairs]), fields)


def prompt_completion(fields: Fields) -> Document:
    prompt, completion = fields.need("prompt"), fields.need("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        pictures, texts = (
            fields.pictures(),
            [
                Text(text, learned=False)
                for text in re.split("<image>|<video>" if fields.video_values() else "<image>", string(prompt))
            ],
        )
        if len(texts) == 1 or not pictures:
            return Document((*pictures, Text(prompt, learned=False), Text(string(completion))))
        if len(texts) - 1 != len(pictures):
            raise BadRecord(f"It has {len(texts) - 1} image placeholders for {len(pictures)} pictures.")
        placed = [part for pair in zip(pictures, texts[1:], strict=True) for part in pair]
        return Document(
            tuple(part for part in (texts[0], *placed, Text(string(completion))) if part != Text("", False))
        )
    context, answer = (
        _as_messages(
            value
            if isinstance(value, list)
            else [value if isinstance(value, dict) else {"role": role, "content": value}]
        )
        for role, value in (("user", prompt), ("assistant", completion))
    )
    return chat(context + answer, fields, first_learned=len(context))


def mmc4(fields: Fields) -> Document:
    """A picture goes before the sentence that it was matched with."""
    sentences, before = fields.listed("text_list"), dict[Any, list[Part]]()
    for info in objects(fields.get("image_info") or []):
        if (index := info.get("matched_text_index")) not in range(len(sentences)):
            raise BadRecord(f"A picture is matched with sentence {index!r:.60} of {len(sentences)}.")
        embedded = info.get("image_base64") and f"data:,{info['image_base64']}"
        before.setdefault(index, []).append(fields.finder.one(embedded or info.get("image_name")))
    parts: list[Part] = []
    for index, sentence in enumerate(sentences):
        parts += [*before.get(index, ()), Text((" " if index and index not in before else "") + string(sentence))]
    return Document(tuple(parts))


def _as_messages(entries: list[Any]) -> list[Record]:
    """An entry may hold a whole exchange."""

    def spread(entry: Record) -> list[Record]:
        if {"role", "from"} & entry.keys() or not {"user", "human", "assistant"} & entry.keys():
            return [entry]
        said = {"user": entry.get("user", entry.get("human")), "assistant": entry.get("assistant")}
        return [{"role": role, "content": content} for role, content in said.items()]

    return [message for entry in objects(entries) for message in spread(entry)]


SCHEMAS: dict[str, Callable[[Fields], Document]] = {
    "pairs": pair,
    "text": plain_text,
    "interleaved": interleaved,
    "questions": question,
    "llava": llava,
    "cauldron": cauldron,
    "messages": messages,
    "prompt_completion": prompt_completion,
    "alpaca": alpaca,
    "mmc4": mmc4,
}


def detect_schema(records: list[Record], columns: dict[str, str], mapped: dict[str, str], origin: str) -> str:
    roles = columns.keys()
    # The fields that each layout needs, the likeliest layout first. One that the user has mapped comes before all.
    needs = {
        "llava": {"conversations"},
        "messages": {"messages"},
        "prompt_completion": {"prompt", "completion"},
        "interleaved": {"texts"},
        "mmc4": {"text_list", "image_info"},
        "questions": {"question", "answer"},
        "alpaca": {"instruction", "output"},
    }
    fitting = [name for name, needed in needs.items() if roles >= needed and "text" not in mapped]
    # Alpaca's own file has each record once more, written out as a text.
    if columns.get("text") == "text" and not roles & {"image", "video"} and not needs["alpaca"] & mapped.keys():
        fitting = [name for name in fitting if name != "alpaca"]
    schema = next((name for name in fitting if needs[name] & mapped.keys()), next(iter(fitting), None))
    if schema == "interleaved":
        lists = (record.get(columns["texts"]) for record in records)
        entries = (entry for texts in lists if isinstance(texts, list) for entry in texts)
        return "cauldron" if any(isinstance(entry, dict) for entry in entries) else "interleaved"
    if schema or "text" in roles:
        return schema or ("pairs" if roles & {"image", "video"} else "text")
    found = sorted({key for record in records for key in record})
    raise UsageError(f"Cannot tell which field of {origin} is the text: it has {found}. Set columns: {{text: NAME}}.")
