"""Changes that are written into a chat template, so that they hold wherever the model is loaded."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from m4.errors import UsageError, suggestion
from m4.processing.answers import END, exchange

# The empty expression keeps Jinja from trimming a line break that the template begins with.
_DEFAULT = "{{# m4 default: {0} #}}{{% set {0} = {0} if {0} is defined else {1!r} %}}{{# m4 end #}}{{{{ '' }}}}"
_DEFAULTS = re.compile(r"\{# m4 default: (\w+) #\}.*?\{# m4 end #\}\{\{ '' \}\}")
_PROMPT_OFF = (
    "{# m4 prompt #}{% set m4_asks = add_generation_prompt and not enable_thinking %}"
    "{% set add_generation_prompt = add_generation_prompt and not m4_asks %}{# m4 end #}{{ '' }}"
)
_PROMPT = "{{# m4 prompt #}}{{{{ {0!r} if m4_asks else '' }}}}{{# m4 end #}}{{{{ '' }}}}"
_PROMPTS = re.compile(r"\{# m4 prompt #\}.*?\{# m4 end #\}\{\{ '' \}\}")
_CLOCK = "{% if m4_clock is defined %}{% set strftime_now = m4_clock.get %}{% endif %}{{ '' }}"
_TIME = re.compile(r"\{# m4 time: (\S+) #\}" + re.escape(_CLOCK))
# Templates are given only plain values, so the time goes to them in each of their formats.
_TIME_FORMATS = re.compile(r"""strftime_now\((?:\s*["']([^"'\\]+)["']\s*\))?""")
_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_PER_CHAT = {"messages", "add_generation_prompt"}


def with_defaults(template: str, keywords: Mapping[str, Any]) -> str:
    """A keyword that is passed to `apply_chat_template` still wins."""
    if not keywords:
        return template
    defaults, rest = _split(template)
    known = {name for code in _CODE.findall(rest) for name in re.findall(r"[A-Za-z_]\w*", code)} - _PER_CHAT
    for name, value in keywords.items():
        if name not in known:
            raise UsageError(f"chat_template_kwargs: the chat template takes no {name!r}.{suggestion(name, known)}")
        defaults[name] = _DEFAULT.format(name, value)
    return "".join(defaults.values()) + rest


def with_own_prompt(template: str) -> str:
    """Undoes `with_prompt`."""
    return _PROMPTS.sub("", template)


def with_prompt(template: str, prompt: str) -> str:
    """`add_generation_prompt` then writes `prompt`, unless `enable_thinking` asks for the template's own."""
    defaults, rest = _split(template)
    # Jinja drops a template's last line break.
    return "".join(defaults.values()) + _PROMPT_OFF + rest.removesuffix("\n") + _PROMPT.format(prompt)


def with_time(template: str, time: datetime) -> str:
    """For a template that writes today's date. The time counts only where `clock_of` is passed."""
    note = f"{{# m4 time: {time.isoformat()} #}}{_CLOCK}"
    formats = _TIME_FORMATS.findall(template)
    return note + _TIME.sub("", template) if formats and all(formats) else template


def clock_of(template: str) -> dict[str, Any]:
    """The keywords with which a run's chats have the same tokens on every day."""
    if not (found := _TIME.search(template)):
        return {}
    time = datetime.fromisoformat(found[1])
    return {"m4_clock": {format: time.strftime(format) for format in _TIME_FORMATS.findall(template)}}


def plain_prompt(render: Callable[..., str]) -> str | None:
    """What the template writes before an answer that has no reasoning, if that is not its prompt for an answer."""
    chat = exchange(END)
    try:
        before, prompt = (render(chat[:1], add_generation_prompt=asks) for asks in (False, True))
        trained, found, _ = render(chat, add_generation_prompt=False).partition(END)
    except (TemplateError, TypeError):
        return None
    # A last space belongs to the answer's first token.
    trained = trained.rstrip(" ")
    differs = trained.rstrip() != prompt.rstrip()
    return trained.removeprefix(before) if found and differs and trained.startswith(before) else None


def _split(template: str) -> tuple[dict[str, str], str]:
    return {found[1]: found[0] for found in _DEFAULTS.finditer(template)}, _DEFAULTS.sub("", template)
