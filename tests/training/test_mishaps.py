"""What can fail is tried at the start, whatever ends a run saves first, and finished means trained."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import SafetensorError

import m4
from m4.checkpoints import tensor_store
from m4.config.file import load_run
from m4.errors import UsageError
from m4.families.composed.family import Composed
from m4.processing import images
from m4.training.callbacks.health import Window
from m4.training.folder import final_model
from tests.distributed.test_engines import SHARDED
from tests.forks import command, launch
from tests.runs import column, metrics, train, vloom, write_jsonl, write_pairs
from tests.training.test_resume import steps_saved


class Act(m4.Callback):
    """For a config: at a step, on one rank, do one of the things below."""

    def __init__(self, what, step, rank=0):
        self.what, self.step, self.rank = what, step, rank

    def on_step(self, run, metrics):
        if (run.step, int(os.environ.get("RANK", 0))) == (self.step, self.rank):
            getattr(self, self.what)(run)

    def kill_a_worker(self, run):
        multiprocessing.active_children()[0].kill()

    def fail(self, run):
        raise OSError(errno.EACCES, "My callback failed")

    def spoil(self, run):
        for weight in run.model.connector.parameters():
            weight.data.fill_(float("nan"))


def acting(what, step, rank=0):
    params = {"what": what, "step": step, "rank": rank}
    return "train.callbacks=" + json.dumps([{"class": "tests.training.test_mishaps:Act", "params": params}])


def one_error(capsys):
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Error"))
    return line


def broken_pairs(folder, count=12, good=0):
    for path in sorted(write_pairs(folder, count).glob("*.png"))[good:]:
        path.write_bytes(path.read_bytes()[:200])
    return folder


def test_a_validation_set_or_a_light_source_without_a_usable_record_is_found_at_the_start(config, tmp_path, capsys):
    broken, good = broken_pairs(tmp_path / "broken"), tmp_path / "documents"
    chat = write_jsonl(tmp_path / "long.jsonl", [{"question": "A photo " * 100, "answer": "red"}])
    cases = {
        f"data.validation=[{good}, {broken}]": "data.validation: broken has no usable",
        f"data.train=[{good}, {{path: {broken}, weight: 0.1}}]": "The source broken has no usable",
        f"data.validation=[{chat}]": "data.validation: long.jsonl has no usable",
    }
    for override, message in cases.items():
        assert vloom("train", config, override) == 1
        assert message in one_error(capsys) and not metrics(tmp_path / "run")


def test_a_mostly_broken_source_is_judged_by_itself_and_the_run_is_saved(config, tmp_path, capsys):
    mixture = (
        f"data.train=[{tmp_path / 'documents'}, {{path: {broken_pairs(tmp_path / 'broken', good=1)}, weight: 0.1}}]"
    )
    assert vloom("train", config, mixture, "train.steps=200", "train.save_every=0") == 1
    assert "records of broken were bad" in one_error(capsys)
    assert steps_saved(tmp_path / "run") == [len(metrics(tmp_path / "run"))]


def test_a_few_missing_images_in_a_large_table_do_not_stop_a_run(config, tmp_path):
    chance, folder = random.Random(0), write_pairs(tmp_path / "pairs", 1)
    rows = [
        {"image": "gone.png" if chance.random() < 0.03 else "0.png", "text": "A photo of" * 40} for _ in range(5000)
    ]
    defaults = "data.seq_len=256", "train.global_batch_size=8", "train.steps=2"
    lines = train(config, tmp_path / "run", f"data.train={write_jsonl(folder / 'rows.jsonl', rows)}", *defaults)
    assert lines[0]["skipped"] > 0.25 * lines[0]["documents"]


@pytest.mark.parametrize(("share", "later_share", "stops"), [(0.03, 0.03, False), (0.15, 0.15, False), (0, 0.4, True)])
def test_the_window_forgives_chance_and_forgets_a_good_past(share, later_share, stops):
    chance, window, verdicts = np.random.default_rng(0), Window(), []
    for step in range(2000):
        bad = chance.binomial(4, share if step < 1700 else later_share)
        window.add(np.array([4, bad, bad // 2, 4 - bad]))
        verdicts.append(window.exceeds(0.25))
    assert not any(verdicts[:1700]) and any(verdicts) == stops


def test_a_source_and_settings_that_go_unused_are_named(config, tmp_path, capsys):
    mixture = f"data.train=[{tmp_path / 'documents'}, {{path: 'builtin:shapes', weight: 1.0e-9}}]"
    train(config, tmp_path / "run", mixture, "train.steps=1", "model.fusion=inline", "hub.keep=2")
    said = capsys.readouterr().err
    assert "Nothing of builtin:shapes was trained on" in said and "without hub.repo: hub.keep" in said
    assert "with fusion: inline: model.cross_layer_interval, model.alpha_initializer" in said


@pytest.mark.parametrize(("spoilt_after", "save_every"), [(8, 4), (7, 1), (3, 1), (10, 1)])
def test_a_run_that_diverges_fails_and_keeps_its_last_sound_checkpoint(
    config, tmp_path, capsys, spoilt_after, save_every
):
    words = "train", config, acting("spoil", spoilt_after), f"train.save_every={save_every}", "train.keep_checkpoints=1"
    for _ in range(2):
        assert vloom(*words) == 1
        assert "not finite" in one_error(capsys)
        assert not (tmp_path / "run/final").exists() and not (tmp_path / "run/status").exists()
        sound = steps_saved(tmp_path / "run")[0]
        assert sound == (spoilt_after - 1) // save_every * save_every
    train(config, tmp_path / "run", f"train.resume_from_step={sound}")
    assert all(weight.isfinite().all() for weight in m4.load(tmp_path / "run/final")[0].parameters())


def test_a_bad_last_batch_fails_the_run_but_its_sound_weights_are_saved(config, tmp_path, monkeypatch, capsys):
    class Poison(m4.Callback):
        def before_step(self, run):
            run.objective.z_loss = float("inf") if run.step == 10 else 0

    with pytest.raises(UsageError, match="not finite in step 10"):
        m4.train(config, callbacks=[Poison()])
    assert steps_saved(tmp_path / "run")[-1] == 10
    assert vloom("train", config) == 1 and vloom("train", config, "train.steps=11") == 0


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("what", "words", "status"), [("kill_a_worker", "SIGKILL", True), ("fail", "My callback", False)]
)
def test_one_ranks_failure_saves_and_gives_one_message(config, tmp_path, ranks, what, words, status):
    common = "train.steps=14", "train.save_every=0", "data.workers=1", "train.lr=3e-4"
    sharded, log = SHARDED if ranks > 1 else [], tmp_path / "log"
    code, output = launch(command, "train", config, *common, *sharded, acting(what, 3, ranks - 1), ranks=ranks, log=log)
    assert code == 1 and output.count(words) == 1 and "Traceback" not in output, output
    assert (tmp_path / "run/status").exists() == status
    assert steps_saved(tmp_path / "run") == [len(metrics(tmp_path / "run"))] != [14]
    expected = train(config, tmp_path / "unbroken", *common)
    assert column(train(config, tmp_path / "run", *common)) == pytest.approx(column(expected), abs=1e-4)


def test_running_out_of_memory_in_a_step_saves_the_step_before(config, tmp_path, monkeypatch):
    expected, loss, calls = train(config, tmp_path / "unbroken"), Composed.score, iter(range(26))

    def failing(*arguments, **options):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return loss(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Composed, "score", failing)
        m4.train(config)
    assert steps_saved(tmp_path / "run") == [4, 6]
    assert column(train(config, tmp_path / "run")) == column(expected)


def test_an_image_that_storage_fails_to_give_is_not_a_bad_record(config, tmp_path, monkeypatch, capsys):
    expected, plain, calls = train(config, tmp_path / "unbroken"), images.Image.open, iter(range(8))

    def failing(*arguments, **options):
        if next(calls, None) is None:
            raise OSError(errno.EIO, "Input/output error")
        return plain(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(images.Image, "open", failing)
        assert vloom("train", config) == 1
    assert "Input/output error" in one_error(capsys) and (tmp_path / "run/status").read_text() == "faulted\n"
    assert column(train(config, tmp_path / "run")) == column(expected)


def test_a_failed_write_of_final_is_one_message_and_the_same_command_completes_it(
    config, tmp_path, monkeypatch, capsys
):
    def full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch:
        patch.setattr(final_model, "save_file", full)
        assert vloom("train", config) == 1
    assert "final: No space left on device" in one_error(capsys)
    assert steps_saved(tmp_path / "run")[-1] == 10 and not list(tmp_path.glob("run/*final*"))
    assert len(train(config, tmp_path / "run")) == 10 and (tmp_path / "run/final/config.json").exists()


def test_a_disk_without_room_for_the_model_is_found_at_the_start(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    assert vloom("train", config) == 1
    assert "Make room" in one_error(capsys) and not (tmp_path / "run/frozen").exists()


def test_training_goes_on_while_a_checkpoint_is_written_from_a_copy(config, tmp_path, monkeypatch):
    train(config, tmp_path / "plain", "train.background_saves=false")
    released, save, seen = threading.Event(), tensor_store.save_file, []

    class Release(m4.Callback):
        def on_step(self, run, metrics):
            if run.step == 7:
                seen.extend(run.folder.glob("checkpoints/step-*"))
                released.set()

        def on_save(self, run, checkpoint):
            seen.append((checkpoint.name, (checkpoint / "manifest.json").exists()))

    def held_up(tensors, path, metadata):
        assert "step-4" not in str(path) or released.wait(30)
        save(tensors, path, metadata)

    monkeypatch.setattr(tensor_store, "save_file", held_up)
    m4.train(config, callbacks=[Release()])
    assert seen == [(f"step-{step}", True) for step in (4, 8, 10)]
    first, second = (tmp_path / name / "checkpoints/step-4/manifest.json" for name in ("plain", "run"))
    assert first.read_text() == second.read_text()


def export_in_small_files(*words):
    final_model.SMALLEST_FILE_BYTES, save = 1, final_model.save_file
    final_model.save_file = lambda tensors, *rest: print(f"rank {os.environ['RANK']} writes") or save(tensors, *rest)
    command("train", *words)


def test_the_ranks_share_the_writing_of_final(config, tmp_path):
    code, output = launch(export_in_small_files, config, "train.steps=1", *SHARDED, ranks=2, log=tmp_path / "log")
    assert code == 0 and output.count("rank 0 writes") >= 4 <= output.count("rank 1 writes"), output
    torch.testing.assert_close(
        *(m4.load(tmp_path / name)[0].state_dict() for name in ("run", "run/final")), rtol=0, atol=0
    )


class ShowTimeouts(m4.Callback):
    def on_start(self, run):
        from deepspeed.utils import groups

        backend = groups._clone_world_group()._get_backend(torch.device("cpu"))
        print("DeepSpeed waits", backend.options._timeout, flush=True)


def test_deepspeeds_groups_have_the_runs_timeout(config, tmp_path):
    words = "train.steps=1", "train.timeout_minutes=2", "train.callbacks=[tests.training.test_mishaps:ShowTimeouts]"
    _, output = launch(command, "train", config, *words, *SHARDED, ranks=2, log=tmp_path / "log")
    assert output.count("DeepSpeed waits 0:02:00") == 2, output


@pytest.mark.parametrize(
    "text", ["r/run #2", "#2", "007", "1e3", "yes", "a: b", "[draft] one", "*", "&a b", "it's", "12:30"]
)
def test_an_override_that_is_text_stays_as_it_was_typed(config, text):
    run = load_run(config, [f"{key}={text}" for key in ("train.output_dir", "data.train.0.name", "slurm.account")])
    assert run.train.output_dir == run.data.train[0].name == run.slurm.account == text


def test_other_overrides_are_yaml(config):
    run = load_run(config, ["train.lr=1e-3 # high", "train.feature_cache=null", "hub.repo='a/b'", "data.train=[a, b]"])
    assert (run.train.lr, run.train.feature_cache, run.hub.repo, len(run.data.train)) == (1e-3, None, "a/b", 2)
