"""`m4.train` and `m4.load`, as scripts and notebooks call them."""

import copy
import gc
import json
import logging
import os
import random
import signal
import sys
import warnings
import weakref

import datasets
import numpy as np
import pandas
import pytest
import torch
import yaml
from accelerate import PartialState
from jupyter_client.manager import run_kernel
from PIL import Image

import m4
from m4.data.document import Document, Picture, Text
from m4.errors import UsageError
from tests.runs import ROOT, WORDS, column, vloom
from tests.tiny import make_image


@pytest.fixture
def values(config):
    return yaml.safe_load(config.read_text())


def process_state():
    logger = logging.getLogger("m4")
    return {
        "environment": dict(os.environ),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "logger": (logger.level, logger.propagate, list(logger.handlers)),
        "torch": (torch.get_default_dtype(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "group": torch.distributed.is_initialized(),
        "accelerate": dict(PartialState._shared_state),
        "warnings": list(warnings.filters),
        "path": [path for path in sys.path if "site-packages" not in path],
    }


def test_runs_in_one_process_do_not_affect_it_or_each_other(values, tmp_path, backbones):
    models = []

    class Remember(m4.Callback):
        def on_start(self, run):
            models.append(weakref.ref(run.model))

    def train(name, *overrides):
        return m4.train(
            values, f"train.output_dir={tmp_path / name}", "train.steps=3", *overrides, callbacks=[Remember()]
        )

    given, first = copy.deepcopy(values), train("first")
    assert (first.status, first.final, column(first.metrics, "step")) == (
        "finished",
        tmp_path / "first/final",
        [1, 2, 3],
    )
    own = "model.architecture=tests.own_parts:PassesThrough"
    with torch.no_grad():
        before = process_state()
        for index, overrides in enumerate(
            [
                ["train.zero_stage=3"],
                ["train.zero_stage=1", own],
                ["train.trackers=[tensorboard]"],
                ["train.zero_stage=3"],
            ]
        ):
            assert column(train(str(index), *overrides).metrics) == pytest.approx(column(first.metrics), abs=1e-5)
        with pytest.raises(UsageError, match="cannot import"):
            train("failed", "train.zero_stage=3", "model.connector=no:Such")
        assert process_state() == before
    gc.collect()
    assert values == given and [model() for model in models] == [None] * 5
    assert all(weight.numel() for weight in backbones.compose()[0].parameters())


def test_records_in_memory_in_any_form_train_as_their_files_do(values, tmp_path):
    texts = ["".join(WORDS[: 1 + index % 6]) for index in range(9)]
    paths = [tmp_path / f"{index}.png" for index in range(9)]
    for index, path in enumerate(paths):
        make_image(index).save(path)

    def records(images):
        return [{"image": image, "caption": text} for image, text in zip(images, texts, strict=True)]

    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in records(map(str, paths))))
    table = datasets.Dataset.from_list(records(map(make_image, range(9))))
    unlabelled = table.rename_column("caption", "raw")
    sources = {
        "file": tmp_path / "pairs.jsonl",
        "images": records(map(make_image, range(9))),
        "unread files": [{"path": records(map(Image.open, paths)), "name": "mine"}],
        "arrays": [tuple(records(np.array(make_image(index)) for index in range(9)))],
        "frame": pandas.DataFrame(records(map(str, paths))),
        "documents": [Document((Picture(path), Text(text))) for path, text in zip(paths, texts, strict=True)],
        "data set": table,
        "splits": {"path": datasets.DatasetDict(test=table.select([0]), train=table)},
        "transformed": unlabelled.with_transform(lambda rows: {"image": rows["image"], "text": rows["raw"]}),
    }
    losses = {}
    for name, source in sources.items():
        values["data"] |= {"train": source, "workers": 2 * (name == "unread files")}
        losses[name] = column(m4.train(values, f"train.output_dir={tmp_path / name}", "train.steps=2").metrics)
    assert losses == dict.fromkeys(sources, losses["file"])

    values["data"]["train"] = records(map(make_image, range(9)))
    assert len(m4.train(values, f"train.output_dir={tmp_path / 'images'}", "train.steps=3").metrics) == 3
    values["data"]["train"][4]["caption"] = "changed"
    with pytest.raises(UsageError, match="the content of in-memory:list is not"):
        m4.train(values, f"train.output_dir={tmp_path / 'images'}")
    with pytest.raises(UsageError, match="was given from Python"):
        m4.train(tmp_path / "images/config.yaml")
    for source, message in ((iter([]), "not a list_iterator"), (table.to_iterable_dataset(), "not a IterableDataset")):
        with pytest.raises(UsageError, match=message):
            m4.train(values | {"data": {"train": source}})
    with pytest.raises(UsageError, match="It is a tuple, not a dict"):
        m4.train(values | {"data": {"train": [[(make_image(0), "A photo")]]}})


class Adds(m4.Callback):
    def __init__(self, name="extra", stop_at=None):
        self.name, self.stop_at = name, stop_at

    def on_step(self, run, metrics):
        run.model.eval()
        metrics[self.name] = {"tensor": torch.tensor(2.0), "nan": np.float32("nan"), "text": run.processor.image_token}
        if run.step == self.stop_at:
            run.stop()


def test_objects_stand_for_their_names_and_the_saved_config_resumes_from_the_command(values, tmp_path):
    class Local(torch.nn.Linear): ...

    values["train"] |= {"optimizer": torch.optim.SGD, "callbacks": [Adds, {"class": Adds, "params": {"name": "two"}}]}
    stopped = m4.train(values, callbacks=[Adds("three", stop_at=2)])
    assert (stopped.status, stopped.final) == ("stopped", None)
    for name in ("extra", "two", "three"):
        assert stopped.metrics[-1][name] == {"tensor": 2, "nan": None, "text": "<image>"}
    assert vloom("train", stopped.folder / "config.yaml") == 0
    assert "two" in json.loads((stopped.folder / "metrics.jsonl").read_text().splitlines()[-1])

    values["model"]["connector"], values["data"]["augment"] = Local, lambda image, chance: image
    result = m4.train(values, f"train.output_dir={tmp_path / 'local'}", "train.steps=1")
    assert type(m4.load(result.final, trust_remote_code=True)[0].connector) is Local
    with pytest.raises(UsageError, match=r"m4\.train\(config, callbacks="):
        m4.train(values | {"train": values["train"] | {"callbacks": [Adds()]}})
    with pytest.raises(UsageError, match=r"instances of subclasses of m4\.Callback"):
        m4.train(values, callbacks=[Adds])


NOTEBOOK = """
import sys; sys.path.insert(0, {root!r})
import m4
class Mine(m4.VLOOMForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)
config = {values!r}
config["model"]["architecture"] = Mine
result = m4.train(config)
print(result.status, type(m4.load(result.final, trust_remote_code=True)[0]) is Mine)
"""


def test_in_a_notebook_the_bar_is_drawn_and_a_cells_class_trains_and_loads(values, tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    streams = {"stdout": "", "stderr": ""}

    def collect(message):
        if message["msg_type"] == "stream":
            streams[message["content"]["name"]] += message["content"]["text"]

    with run_kernel() as kernel:
        code = NOTEBOOK.format(root=str(ROOT), values=values)
        reply = kernel.execute_interactive(code, output_hook=collect, timeout=120)["content"]
    assert reply["status"] == "ok", "\n".join(reply["traceback"])
    assert streams["stdout"].endswith("finished True\n")
    assert "\r" + "█" * 30 + " 10/10  loss" in streams["stderr"] and "only this program can load" in streams["stderr"]
