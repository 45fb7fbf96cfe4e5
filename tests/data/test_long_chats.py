"""A chat of many turns with reasoning or tool calls costs what its turns cost."""

import pytest

from m4.data.document import Document, Text, Turn
from m4.processing import answers
from tests.data.test_chat_templates import CALLS, LAST_THINKS, OPEN, QUESTION
from tests.data.test_encoding import encoder_for

THINKS = LAST_THINKS.replace(" and loop.last", "")
NUMBERED = THINKS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index if m.role == 'user' else '' }}").replace(
    OPEN, OPEN.replace("assistant", "assistant ")
)


def long_chat(turns):
    parts = [Turn("system"), Text("Be brief", False)]
    for turn in range(turns):
        reasoned = Turn("assistant", {"reasoning_content": f"legs {turn % 5}"}, True), Text("bird")
        parts += [*QUESTION, *CALLS * (turn % 3), *(reasoned if turn % 4 else (Turn("assistant"), Text("A")))]
    return Document(tuple(parts))


@pytest.mark.parametrize("template", [None, THINKS, NUMBERED])
def test_the_labels_are_those_found_by_rendering_every_start_of_the_chat(template, monkeypatch):
    encoder = encoder_for(template=template)
    found = encoder.whole(long_chat(12))
    monkeypatch.setattr(answers, "_SHORT_CHAT", 10**6)
    expected = encoder.whole(long_chat(12))
    assert found.ids.tolist() == expected.ids.tolist() and found.learned.tolist() == expected.learned.tolist()
    assert encoder.processor.decode(found.ids[found.learned]).count("legs") == 9


@pytest.mark.parametrize("template", [None, THINKS, LAST_THINKS])
def test_twice_the_turns_render_twice_the_messages(template, monkeypatch):
    encoder, rendered = encoder_for(template=template), []
    render = encoder.processor.apply_chat_template

    def counted(messages, **options):
        rendered[-1] += len(messages)
        return render(messages, **options)

    monkeypatch.setattr(encoder.processor, "apply_chat_template", counted)
    for turns in (24, 48):
        rendered.append(0)
        encoder.whole(long_chat(turns))
    assert rendered[1] < 2.2 * rendered[0]
