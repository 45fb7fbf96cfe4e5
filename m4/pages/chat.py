"""A page on which to talk to a model, with several pictures and turns."""

import html
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import torch
from transformers import TextIteratorStreamer

from m4.data.document import Document, Part, Picture, Text, Turn, Video
from m4.errors import UsageError, extra
from m4.evaluation.predictor import Predictor
from m4.processing.video import VIDEO_SUFFIXES


def conversation(history: list[dict[str, Any]], message: dict[str, Any], as_chat: bool) -> Document:
    """Gradio's messages as a prompt. Without `as_chat`, only the last one's pictures and text, to be continued."""
    content = [*({"file": {"path": path}} for path in message["files"]), {"text": message["text"]}]
    parts: list[Part] = []
    role = None
    for turn in [*(history if as_chat else []), {"role": "user", "content": content}]:
        if as_chat and turn["role"] != role:
            parts.append(Turn(role := turn["role"]))
        # Gradio lists a turn's text and files in any order; models expect the pictures first.
        parts += [_attached(Path(entry["file"]["path"])) for entry in turn["content"] if "file" in entry]
        parts += [Text(entry["text"], learned=False) for entry in turn["content"] if entry.get("text")]
    return Document((*parts, Turn("assistant")) if as_chat else tuple(parts))


def _attached(path: Path) -> Picture:
    return Video(path) if path.suffix.lower() in VIDEO_SUFFIXES else Picture(path)


def stream(predictor: Predictor, prompt: Document, max_new_tokens: int, temperature: float) -> Iterator[str]:
    """The answer so far, again and again. Closing the iterator stops the model."""
    streamer = TextIteratorStreamer(predictor.encoder.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"do_sample": True, "temperature": temperature} if temperature else {}
    closed = Event()

    def is_closed(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(ids),), closed.is_set(), device=ids.device)

    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(
            predictor.generate, [prompt], max_new_tokens, streamer=streamer, stopping_criteria=[is_closed], **options
        )
        work.add_done_callback(lambda done: done.exception() and streamer.end())
        try:
            answer = ""
            for piece in streamer:
                answer += piece
                yield answer.lstrip()
            work.result()
        finally:
            closed.set()


def _with_text(change: Callable[[str], str], value: Any) -> Any:
    """Gradio's messages, or any part of them, with every text changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_with_text(change, entry) for entry in value]
    if isinstance(value, dict):
        return value | {key: _with_text(change, value[key]) for key in ("content", "text") if key in value}
    return value


def _plain_chatbot(gradio: Any) -> Any:
    """Gradio shows HTML even with Markdown off, so text is escaped on its way to the page, and restored from it."""
    chatbot = gradio.Chatbot(render_markdown=False, latex_delimiters=[], buttons=[], height="65vh", show_label=False)
    to_page, from_page = chatbot.postprocess, chatbot.preprocess
    chatbot.postprocess = lambda value: to_page(_with_text(partial(html.escape, quote=False), value))
    chatbot.preprocess = lambda payload: _with_text(html.unescape, from_page(payload))
    return chatbot


def chat_page(predictor: Predictor, title: str) -> Any:
    gradio = extra("gradio", "chat")

    def respond(
        message: dict[str, Any], history: list[Any], as_chat: bool, length: int, temperature: float
    ) -> Iterator[str]:
        try:
            yield from stream(predictor, conversation(history, message, as_chat), int(length), temperature)
        except UsageError as error:
            raise gradio.Error(html.escape(str(error)), print_exception=False) from error

    return gradio.ChatInterface(
        respond,
        multimodal=True,
        title=html.escape(title),
        chatbot=_plain_chatbot(gradio),
        textbox=gradio.MultimodalTextbox(
            file_types=["image", "video"], file_count="multiple", placeholder="Add images or a video, and ask"
        ),
        additional_inputs=[
            gradio.Checkbox(
                True, label="Use the chat template", info="Turn it off for a model that only continues text."
            ),
            gradio.Slider(1, 1024, 256, step=1, label="Most new tokens"),
            gradio.Slider(0, 2, 0, step=0.05, label="Temperature"),
        ],
        analytics_enabled=False,
    )
