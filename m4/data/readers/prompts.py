"""Reading records for the prompts in them, whether or not they have answers."""

from dataclasses import replace
from typing import Any

from m4.data.document import Document, Text
from m4.data.readers.schemas import SCHEMAS, Fields, role_of

# The schemas want an answer, so they get this one, under this name, and it is taken off again.
_STAND_IN, _FIELD = "-", "\0answer"
_ANSWER = {"role": "assistant", "content": _STAND_IN}


def with_answers(columns: dict[str, str]) -> dict[str, str]:
    """The roles that a source would have if its records were answered."""
    asked = {"question": "answer", "prompt": "completion", "image": "text"}
    return {answer: _FIELD for role, answer in asked.items() if role in columns} | columns


def read_prompt(schema: str, fields: Fields) -> Document:
    """All that comes before a record's last answer. Plain and interleaved text is a prompt as it is."""
    if schema in ("text", "interleaved"):
        return _as_context(SCHEMAS[schema](fields).parts)
    role, value = _answered(schema, fields)
    answered = replace(fields, record=fields.record | {_FIELD: value}, columns=fields.columns | {role: _FIELD})
    return before_the_answer(SCHEMAS[schema](answered))


def before_the_answer(document: Document) -> Document:
    texts = [index for index, part in enumerate(document.parts) if isinstance(part, Text) and part.learned]
    return _as_context(document.parts[: texts[-1]] if texts else document.parts)


def _as_context(parts: tuple[Any, ...]) -> Document:
    return Document(tuple(replace(part, learned=False) if isinstance(part, Text) else part for part in parts))


def _answered(schema: str, fields: Fields) -> tuple[str, Any]:
    if schema in ("pairs", "questions"):
        return "text" if schema == "pairs" else "answer", _STAND_IN
    if schema == "prompt_completion":
        return "completion", _STAND_IN if isinstance(fields.need("prompt"), str) else [_ANSWER]
    role = {"llava": "conversations", "cauldron": "texts"}.get(schema, "messages")
    *earlier, last = fields.listed(role)
    if not isinstance(last, dict):
        return role, [*earlier, last]
    if schema == "cauldron":
        return role, [*earlier, last | {"assistant": _STAND_IN}]
    is_answer = role_of(last.get("from", last.get("role"))) == "assistant"
    return role, [*earlier, *([] if is_answer else [last]), _ANSWER]
