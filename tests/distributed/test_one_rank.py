"""What a user calls on one rank of their own program, while the others do something else."""

import os
import shutil

import pytest
import torch.distributed as dist
from torch.testing import assert_close

import m4
from m4.errors import UsageError
from m4.models.loading import shards
from tests.forks import launch
from tests.stock_models import save_stock
from tests.tiny import make_image, prompt


def load_in_turn(runs, folder):
    """Torch numbers a group's collective calls. The rank that waits takes part in none of them."""
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    expected = {run: m4.load(run / "final")[0].state_dict() for run in runs}
    dist.init_process_group("gloo")
    waiting = dist.new_group()
    for turn in range(2):
        if dist.get_rank() == turn:
            for run in runs:
                for source in (run, run / "checkpoints/step-1", run / "final"):
                    assert_close(m4.load(source)[0].state_dict(), expected[run], rtol=0, atol=0)
            model, processor = m4.load(runs[0])
            model.generate(**prompt(processor, "<image>a"), max_new_tokens=2)
            if turn == 0:
                model.save_pretrained(folder)
            assert_close(m4.VLOOMForCausalLM.from_pretrained(folder).state_dict(), expected[runs[0]], rtol=0, atol=0)
        dist.barrier(waiting)
    assert dist.group.WORLD._get_sequence_number_for_group() == 0

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    _held = HfDeepSpeedConfig({"train_batch_size": 2, "zero_optimization": {"stage": 3}})
    if os.environ["RANK"] == "1":
        assert not any(shards.has_shards(m4.load(run)[0]) for run in runs)
        # It checks all the files, not a share.
        damaged = shutil.copytree(runs[0], folder / "damaged")
        for file in (damaged / "frozen").glob("*.safetensors"):
            whole = file.read_bytes()
            file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(UsageError, match="damaged"):
            m4.load(damaged)
    dist.barrier(waiting)


def test_loading_and_saving_make_no_collective_call(backbones, tmp_path):
    save_stock("internvl", tmp_path / "published")
    models = {
        "composed": {"language_model_name": backbones.language(), "vision_model_name": backbones.vision()},
        "stock": {"pretrained": str(tmp_path / "published")},
    }
    data = {"seq_len": 64, "train": [{"image": make_image(0), "text": "a red circle"}]}
    for name, model in models.items():
        train = {"output_dir": tmp_path / name, "steps": 1, "global_batch_size": 1}
        m4.train({"model": model, "data": data, "train": train})
    runs = [tmp_path / name for name in models]
    code, output = launch(load_in_turn, runs, tmp_path / "saved", ranks=2, log=tmp_path / "log", timeout=120)
    assert code == 0, output
