"""Scores during training, against those of `vloom eval` on the finished model."""

import json

import pytest
import yaml

from tests.runs import train, vloom, write_jsonl
from tests.stock_models import save_stock
from tests.tiny import make_image


def test_a_stock_model_scores_its_task_as_eval_does(tmp_path, capsys):
    save_stock("llava", tmp_path / "model")
    for number in range(4):
        make_image(number).save(tmp_path / f"{number}.png")
    rows = [{"image": f"{n}.png", "question": "What?", "answer": "a red" if n else "the large"} for n in range(4)]
    data = str(write_jsonl(tmp_path / "questions.jsonl", rows))
    settings = {"steps": 1, "global_batch_size": 1, "precision": "fp32", "validation_task": "classify"}
    config = {
        "model": {"pretrained": str(tmp_path / "model")},
        "data": {"train": [data], "validation": [data], "seq_len": 64},
        "train": settings | {"validation_samples": 0},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    (line,) = train(tmp_path / "run.yaml", tmp_path / "run")
    capsys.readouterr()
    assert vloom("eval", tmp_path / "run", data, "--task", "classify", "--json") == 0
    assert 0 < line["val_accuracy"] == pytest.approx(json.loads(capsys.readouterr().out)["metrics"]["accuracy"])
