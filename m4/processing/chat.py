"""Chats: a template that knows of pictures, and which of the tokens that it gives are learned."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from m4.errors import UsageError, first_line
from m4.models.language.tokens import IMAGE
from m4.processing.spans import Span, SpanTokenizer

# Marks the end of an answer on its way through the template.
_END = "\ufdd3"

# Put before a language model's template, it turns lists of text and pictures into the strings that it expects.
_FLATTEN = (
    "{%- set flat = namespace(messages=[], text='') -%}"
    "{%- for message in messages -%}"
    "{%- if message['content'] is string or not message['content'] -%}"
    "{%- set flat.messages = flat.messages + [message] -%}"
    "{%- else -%}"
    "{%- set flat.text = '' -%}"
    "{%- for part in message['content'] -%}"
    "{%- set flat.text = flat.text + ('<image>' if part['type'] == 'image' else part['text']) -%}"
    "{%- endfor -%}"
    "{%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}"
    "{%- endif -%}"
    "{%- endfor -%}"
    "{%- set messages = flat.messages %}"
)
_DEFAULT = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' and eos_token else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def multimodal_template(tokenizer: PreTrainedTokenizerBase, prepend_bos: bool) -> str:
    """The tokenizer's template or a default, made to take pictures and to start as every document does."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else _DEFAULT
    probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]

    def rendered(candidate: str) -> str:
        try:
            return tokenizer.apply_chat_template(probe, chat_template=candidate, tokenize=False)
        except TemplateSyntaxError as error:
            raise UsageError(f"chat_template, line {error.lineno}: {error.message}") from error
        except (TemplateError, TypeError):
            return ""

    if IMAGE not in rendered(template):
        template = _FLATTEN + template
    if prepend_bos and tokenizer.bos_token and not rendered(template).startswith(tokenizer.bos_token):
        template = "{{ bos_token }}" + template
    return template


def content_of(markup: str) -> list[dict[str, str]]:
    """Text with `<image>` in it as the content of a message."""
    pieces = filter(None, re.split(f"({IMAGE})", markup))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def chat_spans(processor: Any, tokenizer: SpanTokenizer, parts: Sequence[str | Span | None]) -> list[Span | None]:
    """A chat as its template writes it, with the answers and their stop tokens learned.

    Among `parts` a string opens that role's turn; there and in the result, None is a picture. An empty last turn
    of the assistant asks for an answer.
    """
    messages: list[dict[str, Any]] = []
    learned: dict[int, dict[str, Any]] = {}
    for part in parts:
        if isinstance(part, str):
            messages.append({"role": part, "content": []})
            continue
        text = part and {"type": "text", "text": tokenizer.escape(part.text.replace(_END, ""))}
        messages[-1]["content"].append(text or {"type": "image"})
        if part and text and part.learned and part.text.strip():
            learned[len(messages) - 1] = text
    is_open = messages[-1] == {"role": "assistant", "content": []}
    render = partial(processor.apply_chat_template, add_generation_prompt=is_open)
    return rendered_spans(render, tokenizer, messages[: -1 if is_open else None], learned)


def rendered_spans(
    render: Callable[[list[dict[str, Any]]], str],
    tokenizer: SpanTokenizer,
    messages: list[dict[str, Any]],
    learned: dict[int, dict[str, Any]],
) -> list[Span | None]:
    """`learned` has, by the number of each message that is, its last text, which is changed here."""
    answers = ["".join(entry.get("text", IMAGE) for entry in messages[number]["content"]) for number in learned]
    for last in learned.values():
        # Inside any white space, which the template may trim.
        body = last["text"].rstrip()
        last["text"] = body + _END + last["text"][len(body) :]
    try:
        rendered = render(messages)
    except (TemplateError, TypeError) as error:
        raise UsageError(f"The chat template refuses it: {first_line(error)}") from error
    *answered, rest = rendered.split(_END)
    pictures = sum(entry["type"] == "image" for message in messages for entry in message["content"])
    if len(answered) != len(answers) or rendered.count(IMAGE) != pictures:
        raise UsageError("The chat template drops or repeats one of its answers or pictures.")

    spans: list[Span] = []
    stretches = [*answered, rest]
    for index, answer in enumerate(answers):
        before, after = stretches[index], stretches[index + 1]
        # A template may drop the start of an answer, such as an earlier turn's reasoning.
        start = len(before) - len(os.path.commonprefix([before[::-1], answer.rstrip()[::-1]]))  # noqa: RUF071
        stop = tokenizer.leading_special(after)
        ending = after[:stop]
        # Without a token that ends it, nothing would stop an answer. After the last, EOS takes the place of any text.
        if not stop and index == len(answers) - 1 and (not after.strip() or max(learned) == len(messages) - 1):
            ending, stop = tokenizer.eos_token, len(after)
        spans += [Span(before[:start], markup=True), Span(before[start:] + ending, markup=True, learned=True)]
        stretches[index + 1] = after[stop:]
    spans.append(Span(stretches[-1], markup=True))
    return [piece for span in spans for piece in _around_pictures(span)]


def _around_pictures(span: Span) -> list[Span | None]:
    texts = span.text.split(IMAGE)
    return [piece for text in texts for piece in (None, Span(text, span.markup, span.learned))][1:]
