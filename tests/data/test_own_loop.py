from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from m4 import padded_collate, text_completion_dataset
from m4.errors import UsageError
from tests.tiny import make_tokenizer


def samples(*lengths):
    return [{"tokens": list(range(1, n + 1)), "labels": list(range(2, n + 2))} for n in lengths]


def test_a_fixed_length_whatever_the_data_holds():
    batch = padded_collate(samples(35, 35), pad_to_length=128)
    assert batch["tokens"].shape == batch["labels"].shape == (2, 128)
    assert (batch["labels"][:, 35:] == -100).all() and (batch["tokens"][:, 35:] == 0).all()
    with pytest.raises(UsageError, match=r"Sample 1 has 200 tokens.*truncate=True"):
        padded_collate(samples(35, 200), pad_to_length=128)


@given(
    st.lists(st.integers(0, 20), min_size=1),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 8]),
    st.booleans(),
)
def test_padding_keeps_each_token_with_its_label(lengths, side, fixed, multiple):
    batch = padded_collate(samples(*lengths), -1, -7, fixed, 4 if multiple else None, truncate=True, padding_side=side)
    width = fixed or max(lengths) + (-max(lengths) % 4 if multiple else 0)
    for row, sample in enumerate(samples(*lengths)):
        for key, fill in (("tokens", -1), ("labels", -7)):
            kept, padding = sample[key][:width], [fill] * (width - len(sample[key]))
            assert batch[key][row].tolist() == (kept + padding if side == "right" else padding + kept)


def test_a_text_file_through_a_data_loader(tmp_path):
    tokenizer, path = make_tokenizer(), tmp_path / "text.txt"
    path.write_text("A photo\n\nof </s> a red circle\n")
    data = text_completion_dataset(tokenizer, path)
    assert [tokenizer.decode(sample["tokens"]) for sample in data] == ["<s>A photo</s>", "<s>of </s> a red circle</s>"]
    assert data[1]["tokens"].count(1) == 1 and data[1]["labels"] == data[1]["tokens"]
    assert list(text_completion_dataset(tokenizer, "text", data_files=str(path), split="train")) == list(data)
    assert text_completion_dataset(tokenizer, path, max_seq_len=3)[1]["tokens"] == data[1]["tokens"][:3]
    packs = [sample["tokens"] for sample in text_completion_dataset(tokenizer, path, max_seq_len=5, packed=True)]
    assert [token for pack in packs for token in pack] == data[0]["tokens"] + data[1]["tokens"] and len(packs[0]) == 5
    (batch,) = DataLoader(data, batch_size=2, collate_fn=partial(padded_collate, pad_to_length=128))
    assert batch["tokens"].shape == (2, 128)
