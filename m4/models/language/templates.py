"""Finding the chat template that a user has named."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from m4.errors import UsageError
from m4.models.loading.sources import PINS, Source

TEMPLATE_FILE = "chat_template.jinja"
_JSON_FILES = ("chat_template.json", "processor_config.json", "tokenizer_config.json")
_PROBE = "An answer"
_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[/?\w+\])")


def read_chat_template(given: str, hub_options: dict[str, Any]) -> str:
    """`given` is a template, a file, or a model's folder or hub id."""
    if _is_jinja(given):
        return given
    path = Path(given)
    if path.is_file():
        source, names = Source(str(path.parent)), (path.name,)
        found = _first_template(source, names)
    else:
        source = Source(given, {key: value for key, value in hub_options.items() if key not in PINS})
        try:
            found = _first_template(source, (TEMPLATE_FILE, *_JSON_FILES))
        except UsageError as error:
            raise type(error)(f"chat_template is neither a Jinja template nor a file. {error}") from error
    if not isinstance(found, str) or not _is_jinja(found):
        raise UsageError(f"chat_template: {given!r} holds no chat template.")
    return found


def end_of_turn(tokenizer: Any, template: str | None) -> str | None:
    """The token, or the marker such as `<|im_end|>`, with which a template ends an answer."""
    for answer in (_PROBE, [{"type": "text", "text": _PROBE}]) if template else ():
        question = "?" if answer == _PROBE else [{"type": "text", "text": "?"}]
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        try:
            _, found, after = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False).partition(
                _PROBE
            )
        except (TemplateError, TypeError):
            continue
        if found:
            known = [
                token for token in tokenizer.get_added_vocab() if token.strip() and after.lstrip().startswith(token)
            ]
            return max(known, key=len) if known else (marker := _MARKER.match(after)) and marker[1]
    return None


def _first_template(source: Source, names: tuple[str, ...]) -> Any:
    for name in names:
        if not name.endswith(".json") and (file := source.file(name)):
            with source.reading(name):
                return file.read_text("utf-8-sig")
        if name.endswith(".json") and (found := (source.json(name) or {}).get("chat_template")):
            # A tokenizer may have several, by name.
            return {each["name"]: each["template"] for each in found}.get("default") if type(found) is list else found
    return None


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
