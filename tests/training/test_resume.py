"""Checkpoints, stops and resuming, in one process."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from m4 import VLOOMForCausalLM
from m4.checkpoints import tensor_store
from m4.objectives.sft import SFT
from m4.training.folder import final_model
from m4.training.trainer import Trainer
from tests.runs import column, launcher, metrics, started, train, vloom, wait_until, write_documents


def without_times(lines):
    measured = ("seconds", "data_seconds", "tokens_per_second", "mfu", "matmul_share", "peak_gib")
    return [{key: value for key, value in line.items() if key not in measured} for line in lines]


def final_weights(folder):
    return load_file(folder / "final/model.safetensors")


def steps_saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (folder / "checkpoints").iterdir())


@pytest.fixture
def after_step(monkeypatch):
    """Call it with a step and something to do once, when that step has been taken."""
    actions, step = {}, Trainer._step

    def step_then_act(trainer, loader):
        result = step(trainer, loader)
        actions.pop(result["step"], lambda: None)()
        return result

    monkeypatch.setattr(Trainer, "_step", step_then_act)
    return actions.__setitem__


@pytest.mark.parametrize(
    ("how", "status"),
    [("file", "stopped"), (signal.SIGINT, "stopped"), (signal.SIGTERM, "interrupted"), (signal.SIGUSR1, "interrupted")],
)
def test_a_stop_in_the_second_epoch_resumes_bit_exactly(backbones, config, tmp_path, after_step, how, status):
    with_dropout = [
        f"model.language_model_name={backbones.language('gpt2')}",
        "model.backbone_dropout=true",
        "train.steps=26",
    ]
    expected = train(config, tmp_path / "unbroken", *with_dropout)
    folder = tmp_path / "broken"
    after_step(22, (folder / "STOP").touch if how == "file" else lambda: os.kill(os.getpid(), how))
    first = train(config, folder, *with_dropout)
    assert (len(first), first[-1]["sources"]["docs.jsonl"]["epoch"]) == (22, 2)
    assert (folder / "status").read_text() == status + "\n" and not (folder / "final").exists()

    assert without_times(train(config, folder, *with_dropout, "data.workers=3")) == without_times(expected)
    assert_close(final_weights(folder), final_weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert steps_saved(folder) == [22, 24, 26]


def test_a_time_budget_saves_and_exits(config, tmp_path):
    assert len(train(config, tmp_path / "run", "train.max_minutes=1e-9")) == 1
    assert steps_saved(tmp_path / "run") == [1]


def test_resuming_needs_no_backbones_and_data_may_move(backbones, config, tmp_path, after_step):
    expected = train(config, tmp_path / "unbroken")
    copy = f"model.language_model_name={shutil.copytree(backbones.language(), tmp_path / 'lm')}"
    after_step(5, (tmp_path / "run/STOP").touch)
    train(config, tmp_path / "run", copy)
    shutil.rmtree(tmp_path / "lm")
    (tmp_path / "documents").rename(tmp_path / "moved")
    (tmp_path / "run").rename(tmp_path / "moved run")
    lines = train(config, tmp_path / "moved run", copy, f"data.train.0.path={tmp_path / 'moved/docs.jsonl'}")
    assert column(lines) == column(expected)


def test_another_model_or_other_data_is_refused_by_name(backbones, config, tmp_path, capsys):
    before = train(config, tmp_path / "run", "train.steps=2")
    changes = {
        "model.fusion=inline": "model.fusion was 'cross_attention' and is 'inline'",
        f"model.language_model_name={backbones.language('phi')}": "model.language_model_name: the content",
        f"data.train.0.path={write_documents(tmp_path / 'other', 29)}": "data.train.0: the content",
        "train.global_batch_size=2": "train.global_batch_size was 4 and is 2",
        "train.steps=1": "beyond train.steps",
    }
    for change, message in changes.items():
        assert vloom("train", config, change) == 1
        assert message in capsys.readouterr().err
    assert metrics(tmp_path / "run") == before


def test_a_second_run_on_one_folder_is_refused_by_name(config, tmp_path, capsys):
    with started(*launcher("python"), "m4", "train", config, "train.steps=100000", log=tmp_path / "log") as first:
        wait_until(lambda: metrics(tmp_path / "run"), first)
        assert vloom("train", config) == 1
        assert f"process {first.pid}" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["flipped bit", "missing file", "empty manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(config, tmp_path, capsys, damage):
    expected, newest = train(config, tmp_path / "run"), tmp_path / "run/checkpoints/step-10"
    moments = next(newest.glob("exp_avg-*"))
    if damage == "flipped bit":
        moments.write_bytes(moments.read_bytes()[:-1] + bytes([moments.read_bytes()[-1] ^ 1]))
    elif damage == "missing file":
        moments.unlink()
    else:
        (newest / "manifest.json").write_text("")
    assert without_times(train(config, tmp_path / "run")) == without_times(expected)
    errors = capsys.readouterr().err
    assert "damaged checkpoint step-10" in errors and "Resuming from step 8" in errors


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_halfway_leaves_the_previous_checkpoint(config, tmp_path, monkeypatch, capsys, failure):
    expected, save = train(config, tmp_path / "unbroken"), tensor_store.save_file

    def failing(tensors, path, metadata):
        if "step-8" in str(path) and path.name.startswith("exp_avg"):
            path.write_bytes(b"half")
            raise failure
        save(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(tensor_store, "save_file", failing)
        assert vloom("train", config, "train.background_saves=false") != 0
    assert isinstance(failure, KeyboardInterrupt) or "No space left" in capsys.readouterr().err
    assert without_times(train(config, tmp_path / "run")) == without_times(expected)
    assert steps_saved(tmp_path / "run") == [4, 8, 10]


def test_going_back_to_a_step_and_skipping_batches_happens_once(config, tmp_path, after_step):
    folder, rollback = tmp_path / "run", ["train.resume_from_step=4", "train.skip_batches=[[5, 7]]"]
    first = train(config, folder)
    after_step(6, (folder / "STOP").touch)
    stopped = train(config, folder, *rollback)
    lines = train(config, folder, *rollback)
    assert lines[:6] == stopped
    assert column(lines, "batch") == [1, 2, 3, 4, 8, 9, 10, 11, 12, 13]
    assert column(lines, "tokens")[4:7] == column(first, "tokens")[7:]
    (abandoned,) = (folder / "abandoned").iterdir()
    assert steps_saved(abandoned) == [8, 10] and metrics(abandoned) == first


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_loss_reaches_neither_weights_nor_checkpoints(config, tmp_path, monkeypatch, capsys, poison):
    loss, poisoned = SFT.loss, range(8, 12)
    calls = iter(range(10**6))

    def sometimes_poisoned(objective, policy, batch):
        return loss(SFT(poison) if next(calls) in poisoned else objective, policy, batch)

    monkeypatch.setattr(SFT, "loss", sometimes_poisoned)
    lines = train(config, tmp_path / "run", "train.steps=4", "train.save_every=1")
    assert [norm is None for norm in column(lines, "grad_norm")] == [False, False, True, False]
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        before, after = (load_file(next((tmp_path / f"run/checkpoints/step-{n}").glob(f"{kind}-*"))) for n in (2, 3))
        assert_close(after, before, rtol=0, atol=0)
    poisoned = range(10**6)
    assert vloom("train", config) == 1
    assert "not finite in the 4 steps up to 8" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["final", "checkpoints/step-10", "."])
def test_a_new_stage_starts_from_earlier_weights_with_other_parts_unfrozen(config, tmp_path, start, capsys):
    train(config, tmp_path / "first")
    model = json.dumps(
        {"pretrained": str(tmp_path / "first" / start), "freeze_text_layers": False, "added_tokens": ["<x>"]}
    )
    stage = [f"model={model}", "train.lr=0", "train.language_lr=1e-3", "train.steps=2"]
    train(config, tmp_path / "second", *stage)
    before, after = final_weights(tmp_path / "first"), final_weights(tmp_path / "second")
    for name, weight in before.items():
        trains = name.startswith("language_model") and "additional" not in name
        assert torch.equal(after[name][: len(weight)], weight) != trains, name
    assert vloom("train", config, *stage, f"train.output_dir={tmp_path / 'second'}", "model.freeze_connector=true") == 1
    assert "model.freeze_connector was None and is True" in capsys.readouterr().err
    assert vloom("data", "check", config, *stage) == 0
    assert vloom("train", config, *stage, "model.fusion=inline") == 1
    assert "With pretrained, only freezing, the vocabulary" in capsys.readouterr().err


def test_exporting_a_tied_model_in_several_files(config, tmp_path, monkeypatch, capsys):
    train(config, tmp_path / "run")
    monkeypatch.setattr(final_model, "FILE_BYTES", 50_000)
    assert vloom("export", tmp_path / "run/checkpoints/step-10", tmp_path / "out") == 0
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    model, report = VLOOMForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_close(
        model.state_dict(), VLOOMForCausalLM.from_pretrained(tmp_path / "run/final").state_dict(), rtol=0, atol=0
    )
    assert vloom("export", tmp_path / "run", tmp_path / "out") == 1
    assert "not empty" in capsys.readouterr().err


def test_a_finished_model_without_checkpoints_is_not_overwritten(config, tmp_path, capsys):
    Path(tmp_path / "run/final").mkdir(parents=True)
    assert vloom("train", config) == 1
    assert "finished model" in capsys.readouterr().err
