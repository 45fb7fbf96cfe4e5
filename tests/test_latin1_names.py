"""File names that are not UTF-8, as old archives unpack them."""

import io
import json
import os
import sys

import pytest

from m4.config.file import load_run
from tests.runs import metrics, vloom, write_config
from tests.tiny import make_image

CAFE = os.fsdecode(b"caf\xe9")
ESCAPED = r"caf\udce9"


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / CAFE).mkdir()
    for index in range(6):
        make_image(index).save(folder / f"{CAFE}-{index}.png")
        (folder / f"{CAFE}-{index}.txt").write_text(f"A photo of {index}")
    (folder / f"{CAFE}-5.png").write_bytes(b"no image")
    return folder


def printed(monkeypatch, *words):
    """Through a stream as strict as a terminal's."""
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True))
    assert vloom(*words) == 0
    return stream.buffer.getvalue().decode()


def test_they_are_read_printed_and_written_by_every_command(data, tmp_path, backbones, monkeypatch, hub):
    run, out = tmp_path / "run", tmp_path / f"{CAFE}.out"
    settings = {"steps": 2, "trackers": ["tensorboard"], "validation_samples": 1}
    config = write_config(tmp_path / f"{CAFE}.yaml", backbones, data, data={"validation": [str(data)]}, train=settings)
    printed(monkeypatch, "train", config)
    assert len(metrics(run)) == 2 and load_run(run / "config.yaml").data.train[0].path == str(data)
    printed(monkeypatch, "train", config, "train.steps=3")
    for checked in (data, config):
        assert f"{ESCAPED}-5" in printed(monkeypatch, "data", "check", checked)
    # The second time, each must know the file for its own.
    for words in [("report", run), ("data", "show", config), ("eval", run, data, "--task", "perplexity")]:
        for _ in range(2):
            printed(monkeypatch, *words, "--out", out)
        assert f"{ESCAPED}-" in (text := out.read_text("utf-8"))
        out.unlink()
    assert all(f"{CAFE}-" in json.loads(line)["origin"] for line in text.splitlines())
    for _ in range(2):
        printed(monkeypatch, "generate", run, "--data", data, "--out", out, "--max-new-tokens", 1)
    assert len({json.loads(line)["origin"] for line in out.read_text("utf-8").splitlines()}) == 6
    printed(monkeypatch, "push", run / "final", "tester/model")
    printed(monkeypatch, "init", tmp_path / "new.yaml", "--data", data)
    assert load_run(tmp_path / "new.yaml").data.train[0].path == str(data)


def test_a_runs_folder_whose_weights_could_not_be_read_is_refused_at_the_start(config, data, capsys):
    assert vloom("train", config, f"train.output_dir={data / 'run'}") == 1
    assert "is not UTF-8" in capsys.readouterr().err and not (data / "run").exists()
