"""Reasoning, tool calls and system prompts on their way through a chat template."""

import numpy as np
import pytest

from m4.data.document import Document, Text, Turn
from m4.processing.answers import warn_once
from tests.data.test_encoding import encoder_for
from tests.data.test_layouts import CALL

OPEN = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}" + OPEN
# As Qwen3 does, it writes the reasoning anew, and only in the last turn.
LAST_THINKS = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<|go|>{{ m.role }}\n"
    "{% set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or inline }}\n</think>\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    "<|end|>{% endfor %}" + OPEN
)
STRIPS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace("assistant\n", "assistant\n<think>\n")
WRITTEN = '{"name": "zoom", "arguments": {"by": 2}}'
QUESTION = Turn("user"), Text("Q", False)
REASONED = Turn("assistant", {"reasoning_content": "legs"}, True), Text("bird")
INLINE = Turn("assistant"), Text("<think>legs</think>bird")
CALLS = Turn("assistant", {"tool_calls": [CALL]}, True), Turn("tool"), Text("ok", False)


@pytest.fixture(autouse=True)
def not_yet_warned():
    warn_once.cache_clear()


def encoded(template, *parts):
    encoder = encoder_for(template=template)
    (chunk,) = encoder.chunks(Document(parts))
    edges = np.flatnonzero(np.diff(chunk.learned, prepend=False, append=False)).reshape(-1, 2)
    return encoder.processor.decode(chunk.ids), [encoder.processor.decode(chunk.ids[a:b]).strip() for a, b in edges]


@pytest.mark.parametrize(
    ("template", "parts", "learned", "lost"),
    [
        (None, REASONED, ["<think>legs</think>bird</s>"], None),
        (None, (*CALLS, *INLINE), [f"<tool_call>{WRITTEN}</tool_call></s>", "<think>legs</think>bird</s>"], None),
        (LAST_THINKS, REASONED, ["<think>\nlegs\n</think>\nbird<|end|>"], None),
        (LAST_THINKS, INLINE, ["<think>\nlegs\n</think>\nbird<|end|>"], None),
        (
            LAST_THINKS,
            (*CALLS, *CALLS, Turn("assistant"), Text("A")),
            [f"<call>{WRITTEN}</call><|end|>"] * 2 + ["A<|end|>"],
            None,
        ),
        (LAST_THINKS, (*INLINE, *QUESTION, Turn("assistant"), Text("A")), ["bird<|end|>", "A<|end|>"], "reasoning"),
        (STRIPS, INLINE, ["bird<|end|>"], "reasoning"),
        (
            STRIPS,
            (Turn("assistant"), Text("<think>legs</think><answer>A</answer>")),
            ["<answer>A</answer><|end|>"],
            "reasoning",
        ),
        (PLAIN, (*CALLS, *INLINE), ["<think>legs</think>bird<|end|>"], "tool calls"),
    ],
)
def test_all_that_the_assistant_says_is_learned_and_a_loss_is_named(template, parts, learned, lost, caplog):
    text, found = encoded(template, *QUESTION, *parts)
    assert found == learned and "None" not in text and "[]" not in text
    assert [lost in message for message in caplog.messages] == [True] * bool(lost)


def test_the_ids_are_the_templates_own_and_the_mask_is_the_same():
    encoder, tools = encoder_for(template=LAST_THINKS), ({"type": "function", "function": {"name": "zoom"}},)
    (chunk,) = encoder.chunks(Document((Turn("user", tools=tools), Text("Q", False), *CALLS, *REASONED)))
    said = [
        ("user", "Q", {}),
        ("assistant", "", CALLS[0].extras),
        ("tool", "ok", {}),
        ("assistant", "bird", REASONED[0].extras),
    ]
    messages = [{"role": role, "content": [{"type": "text", "text": text}], **extras} for role, text, extras in said]
    batch = encoder.processor.apply_chat_template(
        messages, tools=list(tools), tokenize=True, return_dict=True, return_assistant_tokens_mask=True
    )
    assert chunk.ids.tolist() == list(batch["input_ids"][0]) and chunk.learned.tolist() == batch["assistant_masks"][0]


def test_a_special_token_in_a_call_stays_text():
    call = {"function": {"name": "say", "arguments": {"<image>": "<|end|>"}}}
    encoder = encoder_for(template=LAST_THINKS)
    (chunk,) = encoder.chunks(Document((*QUESTION, Turn("assistant", {"tool_calls": [call]}, True))))
    assert '{"<image>": "<|end|>"}' in encoder.processor.decode(chunk.ids[chunk.learned], skip_special_tokens=True)


def test_a_template_that_drops_the_system_prompt_or_the_tools_is_named(caplog):
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    encoded(template, Turn("system", tools=({"name": "zoom"},)), Text("Be brief", False), *QUESTION, *INLINE)
    assert "the list of tools" in caplog.text and "system prompts" in caplog.text


def test_a_prompt_leaves_out_the_reasoning_of_its_answer():
    encoder = encoder_for(template=LAST_THINKS)
    prompt = encoder.whole(Document((*QUESTION, *CALLS, *REASONED)).before_the_answer())
    assert encoder.processor.decode(prompt.ids).endswith("ok<|end|><|go|>assistant\n") and not prompt.learned.any()
