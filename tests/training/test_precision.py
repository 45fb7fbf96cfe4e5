"""What bf16 may round, and what it may not."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from m4 import VLOOMForCausalLM
from tests.distributed.commands import train_each
from tests.forks import launch
from tests.runs import REALLY_SHARDED, column, metrics, train, write_config, write_pairs
from tests.tiny import FUSIONS

BF16 = "train.precision=bf16"


def final(folder):
    return load_file(folder / "final/model.safetensors")


def in_one_process(config, runs):
    """DeepSpeed leaves its marks on a process, so its runs get their own."""
    commands = [[f"train.output_dir={config.parent / name}", *overrides] for name, overrides in runs.items()]
    code, output = launch(train_each, config, commands, log=config.parent / "log", timeout=280)
    assert code == 0, output[-6000:]


def stage(number):
    return [BF16, f"train.zero_stage={number}", *[f"train.deepspeed={json.dumps(REALLY_SHARDED)}"] * (number == 3)]


@pytest.mark.parametrize("fusion", FUSIONS)
def test_bf16_follows_fp32_and_frozen_weights_leave_as_they_came(backbones, config, tmp_path, fusion, device):
    common = f"model.fusion={fusion}", f"model.language_model_name={backbones.language('qwen2')}"
    expected, lines = train(config, tmp_path / "fp32", *common), train(config, tmp_path / "bf16", BF16, *common)
    assert column(lines) == pytest.approx(column(expected), rel=0.02)
    assert column(lines) != column(expected)
    saved, model = final(tmp_path / "bf16"), backbones.compose("qwen2", fusion=fusion)[0]
    assert {weight.dtype for weight in saved.values()} == {torch.float32}
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    assert_close({name: saved[name] for name in frozen}, frozen, rtol=0, atol=0)


def test_backbones_that_came_in_bf16_are_saved_in_bf16(backbones, config, tmp_path):
    model, processor = backbones.compose(dtype=torch.bfloat16)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "narrow")
    train(config, tmp_path / "run", BF16, "train.steps=1", f"model={{pretrained: {tmp_path / 'narrow'}}}")
    saved = final(tmp_path / "run")
    assert saved["language_model.model.norm.weight"].dtype == torch.bfloat16
    assert saved["connector.resampler.latents"].dtype == torch.float32


def test_under_every_engine_a_second_stage_starts_exact_and_awkward_encoders_train(backbones, config, tmp_path, device):
    train(config, tmp_path / "first", "train.steps=3")
    second = [f"model={{pretrained: {tmp_path / 'first'}, freeze_text_layers: false}}", "train.lr=0", "train.steps=1"]
    resnet = [
        f"model.vision_model_name={backbones.vision('test_resnet')}",
        "model.freeze_vision_layers=false",
        "train.steps=3",
    ]
    cached = [f"train.feature_cache={tmp_path / 'features'}", "train.steps=3"]
    runs = {f"second-{number}": second + stage(number) for number in range(4)}
    runs |= {f"resnet-{number}": resnet + stage(number) for number in (0, 2, 3)}
    runs |= {f"cached-{number}": cached + stage(number) for number in (0, 2)}
    in_one_process(config, runs)

    for number in range(4):
        assert_close(final(tmp_path / f"second-{number}"), final(tmp_path / "first"), rtol=0, atol=0)
    expected = train(config, tmp_path / "resnet", *resnet)
    for name in ("resnet-0", "resnet-2", "resnet-3"):
        assert column(metrics(tmp_path / name)) == pytest.approx(column(expected), rel=0.02), name
    assert column(metrics(tmp_path / "cached-2")) == pytest.approx(column(metrics(tmp_path / "cached-0")), rel=0.02)


def test_a_grown_vocabulary_keeps_its_earlier_rows_exact(config, tmp_path):
    train(config, tmp_path / "first", "train.steps=3")
    second = f"model={{pretrained: {tmp_path / 'first/final'}, added_tokens: [<mine>]}}"
    train(config, tmp_path / "second", BF16, second, "train.lr=0", "train.steps=1")
    name = "language_model.model.embed_tokens.additional_embedding.weight"
    before, after = final(tmp_path / "first")[name], final(tmp_path / "second")[name]
    assert len(after) == 3 and torch.equal(after[:2], before)


def test_256_micro_batches_give_the_gradient_of_4(backbones, tmp_path, device):
    """After one step, Adam's first moment is a tenth of the gradient."""
    settings = {"steps": 1, "global_batch_size": 256, "max_grad_norm": 0}
    small = {"cross_layer_interval": 3}
    config = write_config(
        tmp_path / "run.yaml",
        backbones,
        write_pairs(tmp_path / "pairs"),
        model=small,
        train=settings,
        data={"packing": False},
    )
    engines = {"1": stage(1), "2": stage(2), "3": [BF16, "train.zero_stage=3"]}
    in_one_process(
        config,
        {
            f"{name}-{size}": [*engine, f"train.micro_batch_size={size}"]
            for name, engine in engines.items()
            for size in (1, 64)
        },
    )

    def gradient(name):
        moments = load_file(next((tmp_path / name / "checkpoints/step-1").glob("exp_avg-*")))
        return torch.cat([moments[key].flatten() for key in sorted(moments)])

    errors = {
        name: float((gradient(f"{name}-1") - gradient(f"{name}-64")).norm() / gradient(f"{name}-64").norm())
        for name in engines
    }
    # zero.Init would round the rotary frequencies, which no other engine does.
    assert column(metrics(tmp_path / "3-64")) == pytest.approx(column(metrics(tmp_path / "2-64")), rel=1e-6)
    assert max(errors.values()) < 0.01, errors


def test_a_loading_report_comes_with_a_model_in_evaluation_mode(backbones):
    options = {"vision_model_name": backbones.vision(), "output_loading_info": True}
    model, _ = VLOOMForCausalLM.from_pretrained_models(backbones.language(), **options)
    assert not any(module.training for module in model.modules())
