"""What we did not write, we neither delete nor overwrite."""

import json
import shutil
from pathlib import Path

import pytest

from m4 import files, ownership
from tests.runs import contents, train, vloom, write_pairs


def without_lock(folder):
    return {
        path: (content, path.stat().st_mtime_ns) for path, content in contents(folder).items() if path.name != ".lock"
    }


def add_own_files(final):
    (final / ".git").mkdir()
    for name in ("README.md", ".git/HEAD"):
        (final / name).write_text("mine")
    edited = json.dumps(json.loads((final / "generation_config.json").read_text()) | {"top_k": 3, "do_sample": True})
    (final / "generation_config.json").write_text(edited)
    return edited


def test_a_finished_run_is_left_as_it_is_whatever_the_rate(config, tmp_path, capsys):
    train(config, tmp_path / "run")
    add_own_files(tmp_path / "run/final")
    before = without_lock(tmp_path / "run")
    for overrides in ([], ["train.lr=1"]):
        train(config, tmp_path / "run", *overrides)
        assert "already finished" in capsys.readouterr().err
        assert without_lock(tmp_path / "run") == before


def test_a_lost_final_is_written_again_under_the_settings_that_trained_it(config, tmp_path):
    train(config, tmp_path / "run")
    before = {
        name: (tmp_path / "run" / name).read_bytes()
        for name in ("config.yaml", "final/training.json", "final/model.safetensors")
    }
    (tmp_path / "run/final/model.safetensors").unlink()
    train(config, tmp_path / "run", "train.lr=1")
    assert {name: (tmp_path / "run" / name).read_bytes() for name in before} == before


def test_training_on_carries_a_users_files_over_and_sets_their_edits_aside(config, tmp_path):
    train(config, tmp_path / "first")
    # A copy's files have other times.
    folder = shutil.copytree(tmp_path / "first", tmp_path / "run", copy_function=shutil.copy)
    edited = add_own_files(folder / "final")
    (folder / "checkpoints/step-4/notes.txt").write_text("mine")
    (folder / "config.yaml").write_text("# mine\n" + (folder / "config.yaml").read_text())
    train(config, folder, "train.steps=20", "train.keep_checkpoints=1")
    assert json.loads((folder / "final/training.json").read_text())["metrics"]["steps"] == 20
    assert (folder / "final/README.md").read_text() == (folder / "final/.git/HEAD").read_text() == "mine"
    assert [path.read_text() for path in folder.glob("abandoned/*/final/*")] == [edited]
    assert {path.name for path in (folder / "checkpoints").iterdir()} == {"step-4", "step-20"}
    assert (folder / "config.original.yaml").read_text().startswith("# mine")


def test_a_final_without_a_receipt_is_set_aside_whole(config, tmp_path):
    train(config, tmp_path / "run", "train.steps=1")
    (tmp_path / "run/final" / ownership.RECEIPT).unlink()
    before = sorted(contents(tmp_path / "run/final").values())
    train(config, tmp_path / "run", "train.steps=2")
    assert sorted(contents(tmp_path / "run/abandoned").values()) == before


@pytest.mark.parametrize("renames", range(4))
def test_a_replacement_that_is_cut_short_loses_nothing(tmp_path, monkeypatch, renames):
    def write(text):
        (files.begin_folder(folder) / "ours").write_text(text)
        ownership.write_receipt(files.partial_path(folder))
        ownership.publish(folder)

    def rename(path, target, plain=Path.rename):
        if not next(left, None):
            raise KeyboardInterrupt
        return plain(path, target)

    folder, left = tmp_path / "final", iter([True] * renames)
    write("first")
    (folder / "theirs").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        write("second")
    write("third")
    assert [(folder / name).read_text() for name in ("ours", "theirs")] == ["third", "mine"]
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("command", [["train"], ["submit", "--dry-run"]])
@pytest.mark.parametrize("name", ["frozen/berries.txt", "metrics.jsonl", "status", "checkpoints/step-4/model.pt"])
def test_a_folder_with_files_of_our_names_is_refused_untouched(config, tmp_path, capsys, name, command):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text('{"step": 1}\n')
    before = contents(tmp_path / "run")
    assert vloom(*command, config) == 1
    assert f"has its own {name.split('/')[0]}" in capsys.readouterr().err and contents(tmp_path / "run") == before


def test_a_rollback_sets_the_finished_model_aside_with_its_checkpoints(config, tmp_path):
    train(config, tmp_path / "run")
    train(config, tmp_path / "run", "train.resume_from_step=4", "train.max_minutes=1e-9")
    (aside,) = (tmp_path / "run/abandoned").iterdir()
    assert (aside / "final/model.safetensors").exists() and (aside / "checkpoints/step-10").exists()
    assert not (tmp_path / "run/final").exists()


def test_out_replaces_only_what_the_same_command_wrote(config, tmp_path, capsys):
    train(config, tmp_path / "run", "train.steps=1")
    data = tmp_path / "documents/docs.jsonl"
    commands = {
        "scores": ["eval", tmp_path / "run", data, "--task", "perplexity", "--limit", 2],
        "report": ["report", tmp_path / "run"],
        "rows": ["data", "show", config, "--rows", 1],
    }
    before = data.read_bytes()
    for name, command in commands.items():
        out = tmp_path / "new" / name
        assert vloom(*command, "--out", data) == 1 and data.read_bytes() == before
        assert "holds something other than" in capsys.readouterr().err
        assert vloom(*command, "--out", out) == vloom(*command, "--out", out) == 0
        out.write_text(out.read_text().replace('"loss"', '"my_verdict"').replace("<h1>", "<h1>Mine: "))
        assert vloom(*command, "--out", out) == 1


def test_the_feature_cache_evicts_only_its_own_entries(backbones, config, tmp_path):
    cache = (
        f"train.feature_cache={tmp_path / 'cache'}",
        f"data.train={write_pairs(tmp_path / 'pairs')}",
        "train.steps=1",
    )
    train(config, tmp_path / "first", *cache)
    entries = list(tmp_path.glob("cache/*/*/*"))
    strangers = [tmp_path / "cache/encoder-mine/ab/thesis.features", entries[0].with_suffix(".features.bak")]
    for path in strangers:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    other = f"model.vision_model_name={backbones.vision('clip')}", "train.feature_cache_gb=1e-9"
    train(config, tmp_path / "second", *cache, *other)
    assert all(path.exists() for path in strangers) and not any(path.exists() for path in entries)
