"""What a validation is taken on."""

import shutil

import pytest

from m4.data.overlap import warn_of_overlap
from m4.data.readers import open_sources
from m4.data.settings import DataSettings
from tests.runs import train, write_config, write_jsonl
from tests.tiny import make_image


@pytest.mark.parametrize(
    ("trained", "held_out", "is_said"),
    [
        ("parts/a.jsonl", "parts/../parts/a.jsonl", True),
        ("parts/*.jsonl", "parts/b.jsonl", True),
        ("parts/a.jsonl", "copy.jsonl", True),
        ("files", "files/more", True),
        ("parts/a.jsonl", "parts/b.jsonl", False),
        ("splits.jsonl", "splits.jsonl", False),
    ],
)
def test_a_validation_source_that_is_trained_on_is_named(tmp_path, monkeypatch, trained, held_out, is_said):
    for name in "ab":
        write_jsonl(tmp_path / f"parts/{name}.jsonl", [{"text": f"{name} {number}"} for number in range(3)])
    shutil.copyfile(tmp_path / "parts/a.jsonl", tmp_path / "copy.jsonl")
    write_jsonl(tmp_path / "splits.jsonl", [{"text": split, "split": split} for split in ("train", "validation")])
    (tmp_path / "files/more").mkdir(parents=True)
    for number, name in enumerate(("files/0", "files/more/1")):
        make_image(number).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(name)
    said = []
    monkeypatch.setattr("m4.data.overlap.logger.warning", lambda *message: said.append(message))
    data = DataSettings(train=[str(tmp_path / trained)], validation=[str(tmp_path / held_out)])
    warn_of_overlap(data, *open_sources(data))
    assert len(said) == is_said


def test_the_blind_gap_is_over_the_documents_of_the_loss_and_what_is_left_out_is_said(backbones, tmp_path, capsys):
    for number in range(2):
        make_image(number).save(tmp_path / f"{number}.png")
    (tmp_path / "broken.png").write_bytes(b"no image")
    rows = [{"image": f"{number % 2}.png", "text": "a red" + " circle" * number} for number in range(6)]
    crossed = [row | {"image": f"{1 - number % 2}.png"} for number, row in enumerate(rows)]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "a red"}] * 9

    def validated(name, records):
        path = str(write_jsonl(tmp_path / f"{name}.jsonl", records))
        chats = str(write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}]))
        data, settings = {"validation": [path, chats], "seq_len": 64}, {"steps": 1, "lr": 0, "validation_samples": 0}
        config = write_config(tmp_path / "run.yaml", backbones, path, data=data, train=settings)
        return train(config, tmp_path / name, "data.max_skipped_share=0.9")[0]

    own = validated("own", [*rows, {"image": "broken.png", "text": "the large blue triangle"}])
    said = capsys.readouterr().err
    assert "1 validation records are longer than seq_len=64" in said and "val_loss leaves out 1 records" in said
    assert own["val_loss"] + own["val_blind_gap"] == pytest.approx(validated("crossed", crossed)["val_loss"], abs=1e-5)
    assert abs(own["val_blind_gap"]) > 1e-3
