"""Finding a chat's answers in the text that its template makes of it, and saying what the template leaves out."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from m4.errors import UsageError
from m4.models.language.tokens import IMAGE
from m4.processing.spans import SpanTokenizer

logger = logging.getLogger(__name__)

Message = dict[str, Any]
# Unicode sets these aside for a program's private use.
END, BEGIN = "\ufdd3", "\ufdd4"
THINKING = "<think>", "</think>"
# So many messages cost little to render again for each answer.
_SHORT_CHAT = 16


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
    for number in set(learned) - set(rich):
        _mark_end(messages[number])
    whole = render(messages)
    _warn_of_losses(whole, messages, tools, learned)
    if not rich:
        return whole, answers
    # What the whole chat leaves out must not come back when only its start is rendered.
    is_kept = _found_in(whole, list(map(_reasoning, messages)))
    kept = [each if keeps else _without_reasoning(each) for each, keeps in zip(messages, is_kept, strict=True)]
    pieces: list[str] = []
    done, earlier = 0, None
    for number in rich:
        start, end = _place(render, tokenizer, _renderings(render, kept, number, whole, earlier), whole)
        earlier = number, start, end
        if whole[start:end].strip():
            pieces += [whole[done:start], BEGIN, whole[start:end], END]
            done = end
        else:
            del answers[number]
    return "".join([*pieces, whole[done:]]), answers


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def exchange(answer: str) -> list[Message]:
    """The shortest chat that has this answer."""
    said = (("user", "?"), ("assistant", answer))
    return [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said]


class _Renderings(NamedTuple):
    """A chat up to an answer, with the prompt for it, and with the answer. Each begins at `offset` of the whole."""

    offset: int
    before: str
    prompt: str
    through: str


def _renderings(
    render: Callable[..., str], messages: list[Message], number: int, whole: str, earlier: tuple[int, int, int] | None
) -> _Renderings:
    """`earlier` is the number, start and end of the answer that was placed last.

    Rendering all turns again for each answer would take quadratic time. So a short exchange stands in for the turns up
    to that one, wherever the template then writes the rest as it does in the whole chat.
    """

    def of(start: list[Message]) -> list[str]:
        chats = (start, False), (start, True), ([*start, messages[number]], False)
        return [render(chat, add_generation_prompt=asks) for chat, asks in chats]

    if earlier and number > _SHORT_CHAT:
        last, start, end = earlier
        system = messages[:1] if messages[0]["role"] == "system" else []
        with suppress(TemplateError):
            texts = of([*system, *exchange("." + BEGIN), *messages[last + 1 : number]])
            before, prompt, through = (text.partition(BEGIN)[2] for text in texts)
            shared = before[: shared_start(before, prompt)]
            if shared and (offset := whole.rfind(shared, start, end + len(shared))) >= 0:
                return _Renderings(offset, before, prompt, through)
    return _Renderings(0, *of(messages[:number]))


def _place(render: Callable[..., str], tokenizer: SpanTokenizer, texts: _Renderings, whole: str) -> tuple[int, int]:
    """From where the prompt for an answer ends to the token that stops it."""
    offset, prompt, through = texts.offset, texts.prompt, texts.through.rstrip()
    start = shared_start(prompt, whole[offset : offset + len(prompt)])
    # The prompt may go on with a tag that this answer lacks, and which starts as the answer's own does.
    if start < len(prompt) and (tag := prompt.rfind("<", 0, start)) > prompt.rfind(">", 0, start):
        start = tag
    if whole.startswith(through, offset):
        end = offset + tokenizer.trailing_special(through)
    else:
        # The template writes a chat's last turn in another way.
        after = render(exchange("." + END), add_generation_prompt=False).partition(END)[2]
        stop = after[: tokenizer.leading_special(after)].strip() or after.strip()
        end = whole.find(stop, offset + start) if stop else -1
    if not shared_start(texts.before, prompt) <= start <= end - offset:
        raise UsageError("The chat template rewrites earlier turns, so its reasoning or tool calls cannot be found.")
    return offset + start, end


def _found_in(whole: str, texts: Sequence[str]) -> Iterator[bool]:
    """They mostly stand in their order, so the search goes on from the last one."""
    done = 0
    for text in texts:
        place = whole.find(text, done)
        done = max(done, place)
        yield place >= 0 or text in whole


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
        if not all(_found_in(whole, list(map(str, texts)))):
            warn_once(what)


@cache
def warn_once(what: str) -> None:
    logger.warning(
        "The chat template leaves out %s, so the model never sees that. Set model.chat_template to one that keeps it.",
        what,
    )
