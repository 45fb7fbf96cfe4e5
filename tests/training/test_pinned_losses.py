"""However the step is rebuilt or sped up, it gives the losses that the first release gave."""

import pytest
import yaml

from tests.runs import ROOT, column, train

LOSSES = {
    "cross-attention": [5.497425, 5.4531068, 5.3735288, 5.3424367, 5.345236, 5.3224531],
    "inline-lora": [5.5441948, 5.4607655, 5.4208717, 5.3496584, 5.3403177, 5.347082],
}


@pytest.mark.parametrize("fixture", LOSSES)
def test_the_losses_of_both_fusions_are_the_first_releases(fixture, tmp_path, device):
    config = {
        "model": {"pretrained": str(ROOT / "tests/fixtures/format-1" / fixture / "final"), "freeze_text_layers": False},
        "data": {"seq_len": 96, "train": ["builtin:shapes", {"path": "builtin:shapes/test", "loss_weight": 0.5}]},
        "train": {"steps": 6, "global_batch_size": 3, "micro_batch_size": 2, "lr": 1e-2, "z_loss": 1e-3},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    lines = train(tmp_path / "run.yaml", tmp_path / "run", "train.precision=fp32")
    assert column(lines) == pytest.approx(LOSSES[fixture], abs=1e-5)
