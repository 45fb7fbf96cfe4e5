import pytest
import torch
from transformers import AutoProcessor

from m4 import VLOOMProcessor
from m4.errors import UsageError
from tests.tiny import make_image, make_tokenizer, prompt

F = "<fake_token_around_image>"


@pytest.fixture(scope="module")
def processor(backbones):
    return backbones.compose()[1]


def test_prompts_follow_idefics(processor, backbones):
    expected = f"<s>{F}<image>{F}<image>{F}A{F}<image>{F}"
    for text in ("<image><image>A<image>", expected):
        assert processor.decode(prompt(processor, text).input_ids[0]) == expected
    inline = backbones.compose(fusion="inline")[1]
    assert inline.decode(prompt(inline, "<image>A").input_ids[0]) == f"<s>{F}<image><image><image>{F}A"


def test_images_flat_nested_or_by_path(processor, tmp_path):
    make_image(1).save(tmp_path / "a.png")
    texts = ["none", "<image><image>"]
    expected = prompt(processor, *texts)
    for images in ([[], [make_image(0), make_image(1)]], [None, [make_image(0), tmp_path / "a.png"]]):
        batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
        assert torch.equal(batch.pixel_values, expected.pixel_values)
    assert "pixel_values" not in processor(text="none")


def test_a_saved_processor_is_the_same(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    for loaded in (VLOOMProcessor.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path)):
        torch.testing.assert_close(dict(prompt(loaded, "<image>A", "B")), dict(prompt(processor, "<image>A", "B")))
        assert loaded.chat_template == processor.chat_template


def test_mistakes_are_named(processor, backbones):
    with pytest.raises(UsageError, match="Prompt 0 has 0 <image> placeholders for 1"):
        processor(text=["A", "<image>"], images=[[make_image(0)], []])
    with pytest.raises(UsageError, match="2 <image> placeholders for 1"):
        processor(text="<image><image>", images=make_image(0))
    with pytest.raises(UsageError, match="Truncation"):
        prompt(processor, "A photo of a<image>", truncation=True, max_length=3)
    with pytest.raises(UsageError, match="not fetched"):
        processor(text="<image>", images="http://127.0.0.1:1/a.png")
    with pytest.raises(UsageError, match="does not match the model"):
        VLOOMProcessor.for_model(backbones.compose()[0], tokenizer=make_tokenizer(280))
