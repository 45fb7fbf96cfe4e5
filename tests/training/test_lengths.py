"""Without a `seq_len` nothing that fits the model is lost. With one, the run says what is."""

import json
import shutil

import pytest
import yaml

from m4.models.language.context import context_length
from tests.distributed.test_engines import assert_same_run, cut_back, on_two_ranks
from tests.runs import ROOT, column, metrics, train, vloom, write_config, write_jsonl
from tests.tiny import make_image, make_language_model

QUESTION, ANSWER = "A photo", "red circle"


def chat(turns):
    pair = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    return {"messages": pair * turns}


def config_for(tmp_path, backbones, records, context=4096, **data):
    source = write_jsonl(tmp_path / "records.jsonl", records)
    model = {"language_model_params": {"max_position_embeddings": context}}
    length = {"steps": None, "epochs": 1, "global_batch_size": 2}
    return write_config(
        tmp_path / "run.yaml", backbones, source, model=model, data={"seq_len": None} | data, train=length
    )


@pytest.fixture(scope="module")
def per_answer(backbones):
    tokenizer = backbones.compose()[1].tokenizer
    return len(tokenizer.encode(" " + ANSWER, add_special_tokens=False)) + 1


def test_long_chats_are_trained_on_whole_and_short_ones_are_still_packed(tmp_path, backbones, capsys, per_answer):
    turns = [1, 90, 2, 1, 70, 3, 1]
    config = config_for(tmp_path, backbones, map(chat, turns))
    lines = train(config, tmp_path / "run")
    assert sum(column(lines, "learned_tokens")) == sum(turns) * per_answer
    assert sum(column(lines, "cuts")) == sum(column(lines, "skipped")) == 0
    assert max(column(lines, "tokens")) > 1024 and len(lines) <= 3
    said = capsys.readouterr().err
    assert "filled up to 1,024 tokens" in said and "up to 4,096 tokens (the model's context)" in said
    assert "were cut" not in said
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"]
    assert (stored["seq_len"], stored["pack_len"]) == (4096, 1024)
    assert_same_run(on_two_ranks(config, {"two": ["data.workers=1"]})["two"], lines)


def test_a_seq_len_says_what_it_cut_over_all_launches(tmp_path, backbones, capsys, per_answer):
    too_long = {"messages": [{"role": "user", "content": QUESTION * 90}, chat(1)["messages"][1]]}
    config = config_for(tmp_path, backbones, [*map(chat, [30] * 9), chat(1), too_long], seq_len=64)
    train(config, tmp_path / "whole", "train.save_every=2", "train.keep_checkpoints=9")
    cut_back(tmp_path / "whole", tmp_path / "run", 2)
    capsys.readouterr()
    lines = train(config, tmp_path / "run")
    lost = (9 * 30 + 2) * per_answer - sum(column(lines, "learned_tokens"))
    assert sum(column(lines, "cut_tokens")) == lost > 0
    said = capsys.readouterr().err
    assert f"10 records were longer than seq_len=64 and were cut, and {lost:,} learned tokens were left out" in said
    assert "records were skipped 1 time(s)" in said


def test_text_beyond_the_context_goes_on_in_the_next_row_and_counts_once(tmp_path, backbones, capsys):
    config = config_for(tmp_path, backbones, [{"text": "A photo of a red circle " * 40}], context=48)
    lines = train(config, tmp_path / "run")
    assert len(lines) > 2 and sum(column(lines, "cuts")) == 1 and sum(column(lines, "cut_tokens")) == 0
    assert "Raising max_position_embeddings" not in capsys.readouterr().err


def test_an_image_that_is_longer_than_pack_len_is_still_shared(tmp_path, backbones):
    make_image(0).save(tmp_path / "0.png")
    config = config_for(tmp_path, backbones, [{"image": "0.png", "caption": ["red", "blue", "green"]}], pack_len=16)
    words = "model.fusion=inline", "model.use_resampler=false", "data.train.0.share_pictures=true"
    (line,) = train(config, tmp_path / "run", *words)
    assert (line["images"], line["cuts"]) == (1, 0) and line["tokens"] > 16


@pytest.mark.parametrize("fixture", ["format-1/cross-attention", "format-2/native"])
def test_a_stored_run_keeps_the_length_that_it_began_with(fixture, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    stored = ROOT / "tests/fixtures" / fixture
    cut_back(stored, tmp_path / "run", 2)
    config = shutil.copy(stored / "config.yaml", tmp_path)
    assert vloom("train", config, f"train.output_dir={tmp_path / 'run'}", "data.pack_len=20") == 1
    assert "data.pack_len was" in capsys.readouterr().err
    lines = train(config, tmp_path / "run", "data.seq_len=null")
    assert column(lines, "tokens") == column(metrics(stored), "tokens")


def test_data_check_goes_by_the_same_lengths(tmp_path, backbones, capsys):
    assert vloom("data", "check", config_for(tmp_path, backbones, [chat(90)]), "--json") == 0
    found = json.loads(capsys.readouterr().out)["sources"]["records.jsonl"]
    assert found["tokens"] > 1024 and found["cut_tokens"] == 0


@pytest.mark.parametrize(("family", "expected"), [("llama", 256), ("gpt2", 256), ("mamba", None), ("bloom", None)])
def test_the_context_of_a_language_model(family, expected):
    assert context_length(make_language_model(family).config) == expected
