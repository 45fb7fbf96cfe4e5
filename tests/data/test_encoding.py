"""Documents to tokens: labels, chats and cuts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AddedToken, PreTrainedTokenizerFast

from m4 import VLOOMProcessor
from m4.data.batching import cutting
from m4.data.batching.encoding import DocumentEncoder
from m4.data.document import BadRecord, Document, Picture, Text, Turn
from m4.data.settings import EncodingSettings
from m4.inference.predictor import Predictor
from m4.models.language import tokens
from m4.processing.chat import multimodal_template
from tests.tiny import make_image, make_tokenizer

TEMPLATES = {
    None: "</s>",
    "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}": "<|end|>",
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}": "</s>",
    "<s>{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
    "{% else %} {{ m.content }} </s>{% endif %}{% endfor %}": " </s>",
}


def sentencepiece_style():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    alphabet = [chr(code) for code in range(10, 127)]
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["A red circle and a small one What is it"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def encoder_for(tokenizer=None, template=None, seq_len=500, image_seq_len=3, bos=True, tiles=False):
    tokenizer = tokenizer or make_tokenizer()
    tokenizer.add_tokens([AddedToken("<|go|>"), AddedToken("<|end|>", rstrip=True)], special_tokens=True)
    tokens.add_tokens(tokenizer, tokens.MARKUP, ["<mine>"])
    tokenizer.pad_token, tokenizer.chat_template = "</s>", template
    settings = {"size": 4} | ({"resize": "tiles", "longest_edge": 8} if tiles else {})
    processor = VLOOMProcessor(tokenizer, settings, image_seq_len, bos, multimodal_template(tokenizer, bos))
    return DocumentEncoder(processor, EncodingSettings(seq_len=seq_len))


def chat(first="A red circle", second="a small one"):
    turns = Turn("user"), Picture(make_image(0)), Text("What is it", False), Turn("assistant"), Text(first)
    return Document((*turns, Turn("user"), Text("and", False), Turn("assistant"), Text(second)))


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_style])
@pytest.mark.parametrize("tiles", [False, True])
def test_training_gets_the_ids_of_a_prompt(make, tiles):
    encoder, pictures = encoder_for(make(), tiles=tiles), [make_image(0), make_image(1, (9, 2))]
    (chunk,) = encoder.chunks(Document((Text("A re"), Text("d"), *map(Picture, pictures), Text(" circle<mine>"))))
    assert (
        chunk.ids.tolist()
        == encoder.processor(text="A red<image><image> circle<mine></s>", images=pictures).input_ids[0]
    )
    assert encoder.processor.decode(chunk.ids[chunk.learned]).strip() == "A red circle<mine></s>"


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_style])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_has_its_templates_ids_and_learns_the_answers_and_their_stops(make, template):
    encoder = encoder_for(make(), template)
    (chunk,) = encoder.chunks(chat())
    question = [{"type": "image", "image": make_image(0)}, {"type": "text", "text": "What is it"}]
    said = [question, *([{"type": "text", "text": text}] for text in ("A red circle", "and", "a small one"))]
    messages = [
        {"role": role, "content": content} for role, content in zip(["user", "assistant"] * 2, said, strict=True)
    ]
    assert chunk.ids.tolist() == list(
        encoder.processor.apply_chat_template(messages, tokenize=True, return_dict=False)[0]
    )
    edges = np.flatnonzero(np.diff(chunk.learned, prepend=False, append=False)).reshape(-1, 2)
    answers = [encoder.processor.decode(chunk.ids[start:end]).strip() for start, end in edges]
    assert answers == [text + TEMPLATES[template] for text in ("A red circle", "a small one")]


def test_a_literal_image_or_eos_string_stays_text():
    encoder, text = encoder_for(), "say <image> or </s> or <|end|>"
    for document in (Document((Picture(make_image(0)), Text(text))), chat(second=text)):
        (chunk,) = encoder.chunks(document)
        assert (chunk.ids == encoder.processor.image_token_id).sum() == 3
        assert encoder.processor.decode(chunk.ids[chunk.learned], skip_special_tokens=True).endswith(text)


def test_a_chat_is_cut_at_a_turns_end_or_skipped():
    (whole,) = encoder_for().chunks(chat())
    (shortened,) = encoder_for(seq_len=len(whole) - 4).chunks(chat())
    assert (shortened.cuts, whole.cuts, whole.cut_tokens) == (1, 0, 0)
    assert shortened.cut_tokens == whole.learned.sum() - shortened.learned.sum() > 0
    assert encoder_for().processor.decode(shortened.ids).endswith("Assistant: A red circle</s>")
    with pytest.raises(BadRecord, match="first answer"):
        encoder_for(seq_len=len(shortened) - 1).chunks(chat())


def test_an_answer_depends_on_the_image_though_the_users_turn_ends_with_eos(backbones):
    model, processor = backbones.compose()
    processor.chat_template = processor.chat_template.replace("message['role'] == 'assistant' and ", "")
    encoder = DocumentEncoder(processor, EncodingSettings())
    inputs = Predictor(model, encoder).inputs(encoder.chunks(chat()), "right")
    assert "What is it</s>" in processor.decode(inputs["input_ids"][0])
    assert not torch.isclose(model(**inputs).loss, model(**inputs | {"pixel_values": -inputs["pixel_values"]}).loss)


ENCODERS = {
    (bos, tiles): encoder_for(bos=bos, tiles=tiles, image_seq_len=2) for bos in (True, False) for tiles in (True, False)
}
PARTS = st.lists(st.one_of(st.none(), st.tuples(st.text("abc ", min_size=1, max_size=70), st.booleans())), max_size=8)


@given(PARTS, st.integers(28, 60), st.sampled_from(list(ENCODERS)))
def test_cutting_loses_doubles_and_mislabels_nothing(parts, seq_len, kind):
    encoder = ENCODERS[kind]
    encoder.settings.seq_len = seq_len
    document = Document(
        (*(Text(*part) if part else Picture(make_image(n, (3, 3))) for n, part in enumerate(parts)), Text("zz"))
    )

    def learned_with_their_pictures(chunk):
        per_image = 2 * (5 if kind[1] else 1)
        seen, rest = np.divmod(np.cumsum(chunk.ids == encoder.processor.image_token_id), per_image)
        assert (seen[-1], rest[-1]) == (len(chunk.images), 0)
        return [(chunk.ids[i], seen[i] and id(chunk.images[seen[i] - 1])) for i in np.flatnonzero(chunk.learned)]

    chunks = encoder.chunks(document)
    assert all(len(chunk) <= seq_len and not chunk.learned[0] for chunk in chunks)
    found = [token for chunk in chunks for token in learned_with_their_pictures(chunk)]
    assert found == learned_with_their_pictures(encoder.whole(document))


def test_cutting_many_images_joins_each_run_a_few_times(monkeypatch):
    joined, join = [], cutting.join
    monkeypatch.setattr(cutting, "join", lambda runs: joined.append(len(runs)) or join(runs))
    pictures = [Picture(make_image(0, (2, 2)))] * 500
    encoder_for(seq_len=48).chunks(Document((*pictures, Text("A"))))
    encoder_for(seq_len=2200).chunks(Document((Turn("user"), *pictures, *chat().parts[1:] * 20)))
    assert sum(joined) < 4 * 500
