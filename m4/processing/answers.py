"""Finding a chat's answers in the text that its template makes of it, and saying what the template leaves out."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from m4.errors import UsageError
from m4.models.language.tokens import IMAGE
from m4.processing.spans import SpanTokenizer

logger = logging.getLogger(__name__)

Message = dict[str, Any]
# Unicode sets these aside for a program's private use.
END, BEGIN = "\ufdd3", "\ufdd4"
THINKING = "<think>", "</think>"


def marked(
    render: Callable[..., str],
    tokenizer: SpanTokenizer,
    messages: list[Message],
    learned: list[int],
    tools: Sequence[Message],
) -> tuple[str, dict[int, str]]:
    """The text with END after each answer, and those answers' own texts by their numbers.

    A template writes reasoning and tool calls in a way of its own, so an answer with those has BEGIN before it too.
    """
    answers = {number: _text(messages[number]) for number in learned}
    rich = [number for number in learned if messages[number].get("tool_calls") or _reasoning(messages[number])]
    for message in messages:
        message["content"] = message["content"] or [{"type": "text", "text": ""}]
    for number in (number for number in learned if number not in rich):
        _mark_end(messages[number])
    whole = render(messages)
    _warn_of_losses(whole, messages, tools, learned)
    if not rich:
        return whole, answers
    # What the whole chat leaves out must not come back when only its start is rendered.
    kept = [message if _reasoning(message) in whole else _without_reasoning(message) for message in messages]
    places = [(number, *_place(render, tokenizer, kept, number, whole)) for number in rich]
    for number, start, end in reversed(places):
        if whole[start:end].strip():
            whole = whole[:start] + BEGIN + whole[start:end] + END + whole[end:]
        else:
            del answers[number]
    return whole, answers


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _place(
    render: Callable[..., str], tokenizer: SpanTokenizer, messages: list[Message], number: int, whole: str
) -> tuple[int, int]:
    """From where the prompt for this answer ends to the token that stops it."""
    before, prompt = (render(messages[:number], add_generation_prompt=asks) for asks in (False, True))
    start, through = shared_start(prompt, whole), render(messages[: number + 1], add_generation_prompt=False).rstrip()
    # The prompt may go on with a tag that this answer lacks, and which starts as the answer's own does.
    if start < len(prompt) and (tag := prompt.rfind("<", 0, start)) > prompt.rfind(">", 0, start):
        start = tag
    if whole.startswith(through):
        end = tokenizer.trailing_special(through)
    else:
        # The template writes a chat's last turn in another way.
        said = (("user", "?"), ("assistant", "." + END))
        probe = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said]
        after = render(probe, add_generation_prompt=False).partition(END)[2]
        stop = after[: tokenizer.leading_special(after)].strip() or after.strip()
        end = whole.find(stop, start) if stop else -1
    if not shared_start(before, prompt) <= start <= end:
        raise UsageError("The chat template rewrites earlier turns, so its reasoning or tool calls cannot be found.")
    return start, end


def _mark_end(message: Message) -> None:
    last = [entry for entry in message["content"] if entry.get("text", "").strip()][-1]
    # Inside any white space, which the template may trim.
    body = last["text"].rstrip()
    last["text"] = body + END + last["text"][len(body) :]


def _text(message: Message) -> str:
    return "".join(entry.get("text", IMAGE) for entry in message["content"])


def _reasoning(message: Message) -> str:
    inline, found, _ = _text(message).partition(THINKING[1]) if message["role"] == "assistant" else ("", "", "")
    given = message.get("reasoning_content") or message.get("thinking")
    return (given or (found and inline.rpartition(THINKING[0])[2])).strip()


def _without_reasoning(message: Message) -> Message:
    content = [
        entry | {"text": entry["text"].rpartition(THINKING[1])[2].lstrip("\n")} if "text" in entry else entry
        for entry in message["content"]
    ]
    return {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")} | {
        "content": content
    }


def _warn_of_losses(whole: str, messages: list[Message], tools: Sequence[Message], learned: list[int]) -> None:
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    expected = {
        "the reasoning of some answers": [_reasoning(messages[number]) for number in learned],
        "tool calls": [call.get("function", call).get("name", "") for call in calls],
        "the list of tools": [tool.get("function", tool).get("name", "") for tool in tools],
        "system prompts": [_text(message).strip() for message in messages if message["role"] == "system"],
    }
    for what, texts in expected.items():
        if not all(str(text) in whole for text in texts):
            warn_once(what)


@cache
def warn_once(what: str) -> None:
    logger.warning(
        "The chat template leaves out %s, so the model never sees that. Set model.chat_template to one that keeps it.",
        what,
    )
