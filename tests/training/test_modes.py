"""The umask decides who may read what we write."""

import os
import stat

import pytest

import m4
from tests.runs import train, vloom, write_pairs


@pytest.fixture
def group_shares():
    before = os.umask(0o007)
    yield
    os.umask(before)


def test_every_file_and_folder_has_the_mode_that_the_umask_gives(config, tmp_path, hub, group_shares):
    out, data = tmp_path / "out", write_pairs(tmp_path / "pairs", 3)
    options = [f"data.train={data}", f"data.cache_dir={out / 'cache'}", f"train.feature_cache={out / 'features'}"]
    options += ["train.steps=2", "train.keep_best=loss", "model.fusion=inline", "model.lora={rank: 2}"]
    train(config, out / "run", *options)
    for words in (
        ("export", out / "run", out / "copy"),
        ("export", out / "run/final", out / "saved"),
        ("export", out / "run", out / "adapter", "--format", "adapter"),
        ("push", out / "run", "tester/run"),
        ("pull", "tester/run", out / "pulled"),
    ):
        assert vloom(*words) == 0
    m4.load(out / "run")[0].save_pretrained(out / "own")
    holders = {path.parent.name for path in out.rglob("*.safetensors")}
    assert holders >= {"frozen", "step-2", "final", "best", "copy", "saved", "adapter", "own"}
    assert any(out.glob("pulled/frozen/*.safetensors")) and any(out.rglob("*.features"))
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*")}
    assert {path: oct(mode) for path, mode in modes.items() if mode != (0o770 if path.is_dir() else 0o660)} == {}
