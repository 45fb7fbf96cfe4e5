"""Chats: a template that knows of images, and which of the tokens that it gives are learned."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from m4.errors import UsageError, first_line
from m4.models.language.tokens import IMAGE
from m4.processing.answers import BEGIN, END, THINKING, Message, exchange, marked, shared_start
from m4.processing.spans import Span, SpanTokenizer
from m4.processing.templates import clock_of

CLIP = Span(IMAGE, markup=True)

# Put before a language model's template, it turns lists of text and images into the strings that it expects.
_FLATTEN = (
    "{%- set flat = namespace(messages=[], text='') -%}"
    "{%- for message in messages -%}"
    "{%- if message['content'] is string or not message['content'] -%}"
    "{%- set flat.messages = flat.messages + [message] -%}"
    "{%- else -%}"
    "{%- set flat.text = '' -%}"
    "{%- for part in message['content'] -%}"
    "{%- set flat.text = flat.text + {'image': '<image>', 'video': '<video>'}.get(part['type'], part['text']) -%}"
    "{%- endfor -%}"
    "{%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}"
    "{%- endif -%}"
    "{%- endfor -%}"
    "{%- set messages = flat.messages %}"
)
# Put before any template, it turns each video into text, as training does. Not all templates know a video.
VIDEOS_AS_TEXT = (
    "{%- set plain = namespace(messages=[], parts=[]) -%}"
    "{%- for message in messages -%}"
    "{%- if message['content'] is string or not message['content'] -%}"
    "{%- set plain.messages = plain.messages + [message] -%}"
    "{%- else -%}"
    "{%- set plain.parts = [] -%}"
    "{%- for part in message['content'] -%}"
    "{%- set plain.parts = plain.parts + [dict(type='text', text='<video>') if part['type'] == 'video' else part] -%}"
    "{%- endfor -%}"
    "{%- set plain.messages = plain.messages + [dict(message, content=plain.parts)] -%}"
    "{%- endif -%}"
    "{%- endfor -%}"
    "{%- set messages = plain.messages %}{{ '' }}"
)
_DEFAULT = (
    "{{ 'Tools: ' + tools | tojson + '\\n' if tools else '' }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: "
    "{{ '<think>' + message['reasoning_content'] + '</think>' if message['reasoning_content'] else '' }}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{{ '<tool_call>' + call['function'] | tojson + '</tool_call>' }}"
    "{% endfor %}"
    "{{ eos_token if message['role'] == 'assistant' and eos_token else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def multimodal_template(tokenizer: PreTrainedTokenizerBase, prepend_bos: bool) -> str:
    """The tokenizer's template or a default, made to take images and to start as every document does."""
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


def has_video(chat: Sequence[Message]) -> bool:
    lists = (message["content"] for message in chat if isinstance(message.get("content"), list))
    return any(entry["type"] == "video" for content in lists for entry in content)


def content_of(markup: str) -> list[dict[str, str]]:
    """Text with `<image>` in it as the content of a message."""
    pieces = filter(None, re.split(f"({IMAGE})", markup))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


@dataclass(frozen=True)
class Opening:
    """The start of a turn."""

    role: str
    extras: Mapping[str, Any]
    learned: bool
    tools: Sequence[Mapping[str, Any]]


def chat_spans(processor: Any, tokenizer: SpanTokenizer, parts: Sequence[Opening | Span | None]) -> list[Span | None]:
    """A chat as its template writes it, with the answers and their stop tokens learned.

    Among `parts` and in the result, None is an image. Among `parts`, CLIP is a video. An empty last turn of the
    assistant asks for an answer.
    """

    def literal(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {literal(key): literal(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [literal(item) for item in value]
        return tokenizer.escape(value.replace(END, "").replace(BEGIN, "")) if isinstance(value, str) else value

    messages: list[Message] = []
    learned, tools = set(), []
    for part in parts:
        if isinstance(part, Opening):
            messages.append({"role": part.role, "content": [], **literal(part.extras)})
            tools += literal(part.tools)
        elif part is None or part is CLIP:
            # Templates write a video as they do text, and not all of them know one.
            messages[-1]["content"].append({"type": "text", "text": IMAGE} if part else {"type": "image"})
        else:
            text = literal(part.text)
            # A tokenizer may have tokens of its own for these.
            for tag in THINKING if messages[-1]["role"] == "assistant" else ():
                text = text.replace(tokenizer.escape(tag), tag)
            messages[-1]["content"].append({"type": "text", "text": text})
        if part and part.learned and (isinstance(part, Opening) or part.text.strip()):
            learned.add(len(messages) - 1)
    is_open = messages[-1] == {"role": "assistant", "content": []}
    keywords = clock_of(processor.chat_template) | ({"tools": tools} if tools else {})
    render = partial(processor.apply_chat_template, add_generation_prompt=is_open, **keywords)
    said = messages[: -1 if is_open else None]
    return rendered_spans(render, tokenizer, said, sorted(learned), processor.text_version, tools)


def rendered_spans(
    render: Callable[..., str],
    tokenizer: SpanTokenizer,
    messages: list[Message],
    learned: list[int],
    text_version: int,
    tools: Sequence[Message] = (),
) -> list[Span | None]:
    """`learned` has the numbers of the messages that are. Their contents are lists, and are changed here."""
    try:
        rendered, answers = marked(render, tokenizer, messages, learned, tools)
        # After the prompt `Assistant:`, a model has to write the space itself. Before a digit that is a token.
        learns_space = text_version > 1 and not render(exchange(".")[:1], add_generation_prompt=True).endswith(" ")
    except (TemplateError, TypeError) as error:
        raise UsageError(f"The chat template refuses it: {first_line(error)}") from error
    *answered, rest = rendered.split(END)
    images = sum(entry.get("text", IMAGE) == IMAGE for message in messages for entry in message["content"])
    if len(answered) != len(answers) or rendered.count(IMAGE) != images:
        raise UsageError("The chat template drops or repeats one of its answers or images.")

    spans: list[Span] = []
    stretches = [*answered, rest]
    for index, (number, answer) in enumerate(answers.items()):
        before, after = stretches[index], stretches[index + 1]
        if BEGIN in before:
            start, before = before.index(BEGIN), before.replace(BEGIN, "")
        else:
            # A template may drop the start of an answer.
            start = len(before) - shared_start(before[::-1], answer.rstrip()[::-1])
            start -= learns_space and before.endswith(" ", 0, start)
        stop = tokenizer.leading_special(after)
        ending = after[:stop]
        # Without a token that ends it, nothing would stop an answer. After the last, EOS takes the place of any text.
        if not stop and index == len(answers) - 1 and (not after.strip() or number == len(messages) - 1):
            ending, stop = tokenizer.eos_token, len(after)
        spans += [Span(before[:start], markup=True), Span(before[start:] + ending, markup=True, learned=True)]
        stretches[index + 1] = after[stop:]
    spans.append(Span(stretches[-1], markup=True))
    return [piece for span in spans for piece in _around_images(span)]


def _around_images(span: Span) -> list[Span | None]:
    texts = span.text.split(IMAGE)
    return [piece for text in texts for piece in (None, Span(text, span.markup, span.learned))][1:]
