"""Chat templates that behave as those of the published models do, with shorter default system prompts."""

_CHATML_ASKS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _in_order(content, change="", **tags):
    """A message's content, which may be a string. Entries of other types are left out."""
    return (
        f"{{% for p in ([{{'type': 'text', 'text': {content}}}] if {content} is string else {content}) %}}"
        f"{{{{ p.text{change} if p.type == 'text' else {tags!r}.get(p.type, '') }}}}{{% endfor %}}"
    )


def _each(kind, written):
    """Of a content that is a string, nothing is written."""
    return f"{{% for p in m.content if p.type == '{kind}' %}}{{{{ {written} }}}}{{% endfor %}}"


def chatml(start="", system=None, **tags):
    default = f"{{% if messages[0].role != 'system' %}}<|im_start|>system\n{system}<|im_end|>\n{{% endif %}}"
    return (
        f"{start}{default if system else ''}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{_in_order('m.content', **tags)}<|im_end|>\n{{% endfor %}}{_CHATML_ASKS}"
    )


# Images come before a message's text, and no token ends an answer.
LLAVA = (
    "{% for m in messages %}{{ '' if m.role == 'system' else m.role | upper ~ ': ' }}"
    + _each("image", "'<image>\\n'")
    + _each("text", "p.text ~ ' '")
    + "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)
# Images come first, then videos. A space follows the role, except in the generation prompt.
LLAVA_ONEVISION = (
    "{% for m in messages %}<|im_start|>{{ m.role ~ ' ' }}"
    + _each("image", "'<image>'")
    + _each("video", "'<video>'")
    + _each("text", "'\\n' ~ p.text")
    + "<|im_end|>{% endfor %}"
    + _CHATML_ASKS
)
# A system prompt opens the first user's turn, roles must alternate, and each text is trimmed.
GEMMA3 = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}{% for m in messages[has_system | int :] %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('The roles must alternate.') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% if has_system and loop.first %}"
    + _in_order("messages[0].content")
    + "{{ '\\n\\n' }}{% endif %}"
    + _in_order("m.content", " | trim", image="<start_of_image>")
    + "<end_of_turn>\n{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)
# The default system prompt has the date. There is no generation prompt, and other roles and entries are errors.
MISTRAL3 = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}"
    "[SYSTEM_PROMPT]{{ strftime_now('%Y-%m-%d') }}[/SYSTEM_PROMPT]{% endif %}{% for m in messages %}"
    "{% set ends = {'system': ['[SYSTEM_PROMPT]', '[/SYSTEM_PROMPT]'], 'user': ['[INST]', '[/INST]'], "
    "'assistant': ['', eos_token]}.get(m.role) or raise_exception('This role is not known.') %}"
    "{% for p in m.content if p is mapping and p.type not in ['text', 'image'] %}"
    "{{ raise_exception('A message holds only text and images.') }}{% endfor %}{{ ends[0] }}"
    + _in_order("m.content", image="[IMG]")
    + "{{ ends[1] }}{% endfor %}"
)
