"""Anchors work as people expect, and cannot blow a small file up."""

import time

import pytest

from m4.config.file import load_run, load_source
from m4.errors import UsageError
from m4.hub.upload import Destination
from tests.runs import ROOT, vloom, write_jsonl

SMOKE = ROOT / "configs/smoke.yaml"
LEVELS = range(1, 10)
NESTED = "{a0: &a0 [x, x], " + ", ".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in LEVELS) + "}"
MERGED = "{a0: &a0 {x: 1}, " + ", ".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in LEVELS) + "}"


@pytest.mark.timeout(20)
@pytest.mark.parametrize("bomb", [NESTED, MERGED, "{a: &a [*a]}"], ids=["lists", "merges", "circle"])
def test_aliases_that_multiply_are_refused_at_once(tmp_path, bomb):
    (config := tmp_path / "run.yaml").write_text(SMOKE.read_text() + f"  optimizer_params: {bomb}\n")
    started = time.process_time()
    for read in (
        lambda: load_run(config),
        lambda: load_run(SMOKE, [f"train.optimizer_params={bomb}"]),
        lambda: load_source("builtin:shapes", [f"columns={bomb}"]),
    ):
        with pytest.raises(UsageError, match="alias"):
            read()
    assert time.process_time() - started < 1


def test_ordinary_anchors_work_and_an_override_changes_one_use(tmp_path):
    many = "".join(f"    - {{<<: *second, path: part-{index}}}\n" for index in range(300))
    (config := tmp_path / "run.yaml").write_text(
        "model: {pretrained: some/model}\ntrain: {output_dir: run, steps: 1}\ndata:\n  train:\n"
        "    - &first {path: a, columns: &columns {image: photo}, weight: 2}\n"
        f"    - &second {{<<: *first, path: b}}\n{many}"
        "  validation: [*first, {path: c, columns: *columns}]\n"
    )
    data = load_run(config, ["data.validation.0.split=test", "data.train.0.columns.image=scan"]).data
    assert [
        (each.path, each.split, each.weight, each.columns["image"]) for each in data.train[:3] + data.validation
    ] == [
        ("a", None, 2, "scan"),
        ("b", None, 2, "photo"),
        ("part-0", None, 2, "photo"),
        ("a", "test", 2, "photo"),
        ("c", None, 1, "photo"),
    ]


@pytest.mark.timeout(20)
def test_so_are_those_in_a_data_sets_readme_and_in_a_pulled_config(tmp_path, hub, capsys):
    data = write_jsonl(tmp_path / "data/train.jsonl", [{"text": "words"}]).parent
    (data / "README.md").write_text(f"---\nconfigs:\n- {{config_name: default, data_files: [{MERGED}]}}\n---\n")
    assert vloom("data", "check", data) == 1 and "README.md: its YAML aliases" in capsys.readouterr().err
    Destination("me/run", private=True).create()
    Destination("me/run", private=True).commit({"config.yaml": f"train: {MERGED}".encode()}, "A config")
    assert vloom("pull", "me/run", tmp_path / "pulled") == 1 and "its YAML aliases" in capsys.readouterr().err
