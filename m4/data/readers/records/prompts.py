"""Reading records for the prompts in them, whether or not they have answers."""

from dataclasses import replace
from typing import Any

from m4.data.readers.records.chats import ends_with_an_answer
from m4.data.readers.records.record import Fields
from m4.data.readers.records.schemas import ANSWER_ROLES

# The schemas want an answer, so they get this one, under this name, and it is taken off again.
_STAND_IN, _FIELD = "-", "\0answer"
_ANSWER = {"role": "assistant", "content": _STAND_IN}


def with_answers(columns: dict[str, str]) -> dict[str, str]:
    """The roles that a source would have if its records were answered."""
    asked = {"question": "answer", "prompt": "completion", "image": "text", "video": "text", "instruction": "output"}
    # A caption's prompt is not made a chat by a stray field of that name.
    asking = columns.keys() - ({"instruction"} if columns.get("instruction") in ("input", "problem") else set())
    return {answer: _FIELD for role, answer in asked.items() if role in asking} | columns


def with_a_stand_in(schema: str, fields: Fields) -> Fields:
    """In the place of the record's last answer, or after its last question."""
    role, value = _answered(schema, fields)
    return replace(fields, record=fields.record | {_FIELD: value}, columns=fields.columns | {role: _FIELD})


def _answered(schema: str, fields: Fields) -> tuple[str, Any]:
    if role := {"pairs": "text", "questions": "answer", "alpaca": "output"}.get(schema):
        return role, _STAND_IN
    if schema == "prompt_completion":
        return "completion", _STAND_IN if isinstance(fields.need("prompt"), str) else [_ANSWER]
    role = ANSWER_ROLES[schema]
    *earlier, last = fields.listed(role)
    if not isinstance(last, dict):
        return role, [*earlier, last]
    if not {"role", "from"} & last.keys():
        return role, [*earlier, last | {"assistant": _STAND_IN}]
    return role, [*earlier, *([] if ends_with_an_answer([last]) else [last]), _ANSWER]
