"""Which tokens of a chat training would learn, for ids that `apply_chat_template` has made."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from m4.errors import UsageError
from m4.models.language.tokens import BOUNDARY, GLOBAL_VIEW, IMAGE, TILE
from m4.processing.chat import content_of, rendered_spans
from m4.processing.prompts import ImageMarkup
from m4.processing.spans import Span, SpanTokenizer

_VIEWS = re.compile(TILE.format(r"(\d)", r"(\d)") + "|" + GLOBAL_VIEW)


def assistant_mask(
    render: Callable[..., str],
    tokenizer: SpanTokenizer,
    markup: ImageMarkup,
    text_version: int,
    conversation: list[dict[str, Any]],
    ids: list[int],
    grids: Iterator[tuple[int, int]],
) -> list[int]:
    """`ids` have no padding."""
    messages = [message | {"content": _entries(message.get("content"))} for message in conversation]
    learned = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
        and (message.get("tool_calls") or any(entry.get("text", "").strip() for entry in message["content"]))
    ]
    spans: list[Span] = []
    for span in rendered_spans(render, tokenizer, messages, learned, text_version):
        if span is None:
            follows_image = markup.shares_boundary and spans and spans[-1].text.endswith(IMAGE + BOUNDARY)
            span = Span(markup.of(next(grids, (0, 0))).removeprefix(BOUNDARY if follows_image else ""), markup=True)
        if span.text:
            spans.append(span)
    expected, owners = tokenizer(spans)
    mask = np.array([span.learned for span in spans])[owners]
    # The ids may be cut short, or end without the EOS that training adds.
    length = min(len(ids), len(expected) - 1)
    if expected[:length].tolist() != ids[:length]:
        raise UsageError("The assistant's tokens cannot be found: these ids are not those that training would make.")
    same = [own == other for own, other in zip(ids, expected.tolist(), strict=False)]
    return [*(mask[: len(same)] & same).astype(int).tolist(), *[0] * (len(ids) - len(same))]


def _entries(content: Any) -> list[dict[str, Any]]:
    listed = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    if any(entry["type"] == "video" for entry in listed):
        raise UsageError("return_assistant_tokens_mask cannot be used with a video.")
    return [
        new for old in listed for new in (content_of(old["text"]) if old["type"] == "text" else [{"type": "image"}])
    ]


def tile_grids(text: str) -> Iterator[tuple[int, int]]:
    """The rows and columns of each image's tiles."""
    last = 0, 0
    for view in _VIEWS.finditer(text):
        if view[1]:
            last = int(view[1]), int(view[2])
        else:
            yield last
            last = 0, 0
