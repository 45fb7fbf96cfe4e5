"""A later launch with other settings: what the best model and a finished run make of them."""

import json
import shutil

import pytest

import m4
from m4 import files
from m4.training.folder.final_model import exported_step
from tests.runs import column, contents, train, write_config, write_jsonl, write_pairs

# The first validation is the best of all, so only a new search finds another.
VALUES = [1, 5, 4, 3, 6, 7, 8, 9, 9, 9]
WATCHING = ["train.validate_every=1", "train.patience=2", "train.validation_samples=0", "train.global_batch_size=1"]
TASK = ["train.keep_best=val_cider:min", "train.validation_task=caption", "train.validation_task_samples=1"]


class Scripted(m4.Callback):
    def on_step(self, run, metrics):
        metrics["val_loss"] = metrics["val_cider"] = VALUES[run.step - 1]


def run(config, folder, *overrides):
    return m4.train(config, f"train.output_dir={folder}", *WATCHING, *overrides, callbacks=[Scripted()])


def held_out(path, *texts):
    return write_jsonl(path, [{"texts": [text], "images": [None]} for text in texts])


@pytest.fixture(scope="module")
def finished(tmp_path_factory, backbones):
    """A run whose patience ran out at step 3."""
    folder = tmp_path_factory.mktemp("finished")
    data = {"validation": [str(held_out(folder / "first.jsonl", "a red circle", "a blue triangle"))]}
    config = write_config(
        folder / "run.yaml", backbones, write_pairs(folder / "pairs", 3), data=data, train={"keep_best": "val_loss"}
    )
    assert column(run(config, folder / "run").metrics, "best_step") == [1, 1, 1]
    return config


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.parent / "run", tmp_path / "run")


def as_an_earlier_release_left_it(folder):
    last = folder / "checkpoints/step-3"
    state, manifest = (json.loads((last / name).read_text()) for name in ("state.json", "manifest.json"))
    del state["callbacks"]["Best.0"]["yardstick"], state["callbacks"]["SettingsRecord.0"]
    (last / "state.json").write_text(json.dumps(state))
    manifest["sha256"]["state.json"] = files.sha256(last / "state.json")
    (last / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("change", ["content", "documents", "an earlier release's"])
def test_on_other_validation_data_the_best_is_measured_anew_and_the_old_one_is_kept(finished, folder, change):
    weights = (folder / "best/model.safetensors").read_bytes()
    override = f"data.validation={held_out(folder.parent / 'first.jsonl', 'a red circle', 'a large triangle')}"
    if change == "an earlier release's":
        as_an_earlier_release_left_it(folder)
        assert len(run(finished, folder).metrics) == 3
    result = run(finished, folder, "data.validation_documents=1" if change == "documents" else override)
    assert column(result.metrics, "best_step") == [1, 1, 1, 4, 4, 4] and exported_step(result.best) == 4
    assert [path.read_bytes() for path in folder.glob("abandoned/*/best/model.safetensors")] == [weights]


def test_the_best_stays_if_the_data_has_only_moved_or_no_step_is_left(finished, folder):
    moved = shutil.copy(finished.parent / "first.jsonl", folder.parent / "moved.jsonl")
    assert len(run(finished, folder, f"data.validation={moved}", "train.validation_task_samples=7").metrics) == 3
    shutil.rmtree(folder / "final")
    result = run(finished, folder, "train.steps=3", "data.validation_documents=1")
    assert exported_step(result.best) == 1 and not (folder / "abandoned").exists()


def test_a_tasks_best_is_measured_anew_on_another_number_of_samples(finished, tmp_path):
    options = *TASK, f"data.validation={finished.parent / 'pairs'}", "train.patience=1"
    assert len(run(finished, tmp_path, *options).metrics) == 2
    assert len(run(finished, tmp_path, *options, "data.validation_documents=1").metrics) == 2
    result = run(finished, tmp_path, *options, "train.validation_task_samples=2", "train.steps=3")
    assert column(result.metrics, "best_step") == [1, 1, 3]


def test_the_best_objective_is_the_lowest(config, tmp_path):
    lines = train(config, tmp_path / "run", "train.keep_best=objective", "train.validate_every=1", "train.steps=3")
    assert lines[-1]["best_step"] == min(lines, key=lambda line: line["objective"])["step"]


def test_a_resume_lists_what_has_changed_and_a_single_validation_is_pointed_out(finished, folder, capsys):
    train(finished, folder, *WATCHING, "train.steps=4", "train.patience=9", "train.validate_every=4")
    said = capsys.readouterr().err
    assert "Changed since the checkpoint:\n  train.steps was 10 and is 4\n" in said
    assert "Only the last step is validated" in said


@pytest.mark.parametrize("is_old", [False, True])
def test_a_finished_run_names_the_settings_that_differ(finished, folder, capsys, is_old):
    def said(config, *overrides):
        capsys.readouterr()
        train(config, folder, *WATCHING, *overrides)
        return capsys.readouterr().err

    if is_old:
        as_an_earlier_release_left_it(folder)
    before = contents(folder / "final")
    same = said(finished)
    assert "already finished" in same and "no effect" not in same
    other = said(finished, "train.lr=0.5", "data.train.0.loss_weight=2")
    assert "already finished" in other and contents(folder / "final") == before
    assert [line.strip() for line in other.splitlines() if line.startswith("  ")] == [
        "data.train.0.loss_weight was 1.0 and is 2.0",
        "train.lr was 0.003 and is 0.5",
    ]
    if not is_old:
        own = folder / "config.yaml"
        own.write_text(own.read_text().replace("  lr: 0.003", "  lr: 0.25"))
        assert "train.lr was 0.003 and is 0.25" in said(own)
