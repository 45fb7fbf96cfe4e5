"""The best model, patience, a task's score, and each part's rate."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import m4
from tests.runs import column, train, vloom, write_pairs

SCORES = [5, 3, 4, 2, 2, float("nan"), 7, 1, 1, 1]


class Scripted(m4.Callback):
    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def on_step(self, run, metrics):
        metrics["error"] = metrics["gain"] = SCORES[run.step - 1]
        if run.step == self.stop_at:
            run.stop()


def run(config, *overrides, stop_at=None):
    common = "train.validate_every=1", "train.keep_checkpoints=9"
    return m4.train(config, *common, *overrides, callbacks=[Scripted(stop_at)])


def assert_best_is(result, step):
    saved = load_file(next((result.folder / f"checkpoints/step-{step}").glob("weights-*")))
    best = m4.load(result.best)[0].state_dict()
    assert_close({name: best[name] for name in saved}, saved, rtol=0, atol=0)


def test_patience_counts_through_a_resume_and_the_run_stays_finished(config):
    options = "train.keep_best=error", "train.patience=3"
    assert run(config, *options, stop_at=5).status == "stopped"
    result = run(config, *options)
    assert result.status == "finished" and result.final.is_dir()
    assert column(result.metrics, "best_step") == [1, 2, 2, 4, 4, 4, 4]
    assert_best_is(result, 4)
    # As if it had been killed before the export.
    shutil.rmtree(result.best)
    assert run(config, *options).metrics == result.metrics
    assert_best_is(result, 4)
    assert_best_is(run(config, "train.keep_best=error", "train.patience=4"), 8)

    assert_best_is(run(config, *options, "train.resume_from_step=2", stop_at=3), 2)
    (aside,) = result.folder.glob("abandoned/*/best/training.json")
    assert json.loads(aside.read_text())["metrics"]["steps"] == 8


@pytest.mark.parametrize(("metric", "step"), [("gain", 7), ("gain:min", 8), ("error:max", 7)])
def test_the_direction_follows_the_name_unless_it_is_given(config, metric, step):
    assert_best_is(run(config, f"train.keep_best={metric}"), step)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.keep_best=val_loss"], "train.keep_best goes by val_loss, which needs data.validation"),
        (["train.patience=2"], "train.patience goes by val_loss"),
        (["train.validation_task=vqa"], "train.validation_task needs data.validation"),
        (["train.keep_best=val_los", "data.validation=builtin:shapes"], "Did you mean 'val_loss'"),
        (["train.keep_best=loss"], "which this run did not write"),
    ],
)
def test_what_cannot_be_judged_is_refused_at_the_start(config, tmp_path, capsys, overrides, message):
    (tmp_path / "run/best").mkdir(parents=True)
    assert vloom("train", config, *overrides) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run/checkpoints").exists()


@pytest.mark.parametrize(("task", "metric"), [("caption", "cider"), ("classify", "accuracy")])
def test_a_tasks_score_is_that_of_vloom_eval(config, tmp_path, capsys, task, metric):
    pairs = write_pairs(tmp_path / "pairs", 6)
    options = [f"data.train={pairs}", f"data.validation={pairs}", "train.steps=60", "train.save_every=30"]
    options += [f"train.validation_task={task}", "train.validation_task_samples=5", f"train.keep_best=val_{metric}"]
    lines = train(config, tmp_path / "run", *options, "model.freeze_text_layers=false", "train.validation_samples=0")
    assert vloom("eval", tmp_path / "run/best", pairs, "--task", task, "--limit", 5, "--json") == 0
    best = lines[lines[-1]["best_step"] - 1]
    expected = json.loads(capsys.readouterr().out)["metrics"]
    assert {name: best[f"val_{name}"] for name in expected} == pytest.approx(expected)
    assert best[f"val_{metric}"] == max(line.get(f"val_{metric}", 0) for line in lines) > 0


def test_the_summary_and_the_metrics_give_each_parts_rate(backbones, config, tmp_path, capsys):
    options = [f"model.language_model_name={backbones.language('phi')}", "model.freeze_text_layers=false"]
    options += ["train.language_lr=1e-5", "train.vision_lr=1", "train.steps=2", "train.warmup_steps=2"]
    line = train(config, tmp_path / "run", *options)[0]
    rates = {key: value for key, value in line.items() if key.endswith("_lr")}
    assert rates == {"connector_lr": 1.5e-3, "added_tokens_lr": 1.5e-3, "language_lr": 5e-6}
    said = " ".join(capsys.readouterr().err.split())
    assert "trains at a rate of 1e-05 lm_head 9,900 frozen" in said and "train.vision_lr is not used" in said
