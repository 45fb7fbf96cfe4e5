"""TRL's trainers take our model, in both fusions and with any images, and the images reach it."""

import math
import runpy
import sys

import pytest
import torch
import trl
from datasets import Dataset

import m4
from tests.runs import ROOT, train
from tests.tiny import FUSIONS, make_image

QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
COMMON = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-4, "logging_steps": 1, "bf16": False}
COMMON |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def answer(text):
    return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]


def rows(**fields):
    images = make_image(0).resize((48, 16)), make_image(1).resize((16, 32))
    return Dataset.from_list([{"images": [image], "prompt": QUESTION, **fields} for image in images])


MODELS = {
    **{fusion: {"fusion": fusion} for fusion in FUSIONS},
    **{f"{fusion}-native": {"fusion": fusion, "image_fit": "native"} for fusion in FUSIONS},
    "tiles": {"fusion": "inline", "max_tiles_per_side": 3},
}


@pytest.fixture(params=MODELS)
def saved(request, backbones, tmp_path):
    for part in backbones.compose(**MODELS[request.param], added_tokens=["<mine>"]):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def losses_of(trainer):
    """The connector's latents learn only from images that text has seen."""
    latents = trainer.model.connector.resampler.latents
    before = latents.detach().clone()
    trainer.train()
    assert not torch.equal(latents, before)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_sft_has_our_own_loss_with_the_added_tokens(saved, tmp_path):
    model, processor = m4.load(saved)
    settings = trl.SFTConfig(tmp_path, max_length=None, **COMMON)
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=rows(completion=answer("a <mine>")), processing_class=processor
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    expected = m4.load(saved)[0](**{key: batch[key] for key in (*processor.model_input_names, "labels")}).loss
    first, second = losses_of(trainer)
    assert first == pytest.approx(expected.item(), abs=1e-3) and second < first


@pytest.mark.parametrize("has_reference", [False, True])
def test_dpo(saved, tmp_path, has_reference):
    model, processor = m4.load(saved)
    pairs, settings = (
        rows(chosen=answer("red"), rejected=answer("blue")),
        trl.DPOConfig(tmp_path, max_length=None, **COMMON),
    )
    reference = m4.load(saved)[0] if has_reference else None
    first, second = losses_of(
        trl.DPOTrainer(model, reference, settings, train_dataset=pairs, processing_class=processor)
    )
    assert first == pytest.approx(math.log(2), abs=1e-3) and second < first


def test_grpo(saved, tmp_path):
    def lengths(completions, **_):
        return [float(len(each[0]["content"])) + number for number, each in enumerate(completions)]

    model, processor = m4.load(saved)
    settings = trl.GRPOConfig(tmp_path, num_generations=2, max_completion_length=4, **COMMON)
    assert (
        len(losses_of(trl.GRPOTrainer(model, lengths, settings, train_dataset=rows(), processing_class=processor))) == 2
    )


def test_distillation(saved, tmp_path):
    (model, processor), (teacher, _) = m4.load(saved), m4.load(saved)
    with torch.no_grad():
        teacher.get_output_embeddings().additional_fc.weight.mul_(30)
    settings = trl.DistillationConfig(tmp_path, max_completion_length=4, **COMMON)
    trainer = trl.DistillationTrainer(model, teacher, settings, train_dataset=rows(), processing_class=processor)
    # The two differ only in their added rows, so a loss over the pretrained ones would be zero.
    assert losses_of(trainer)[0] > 1e-4


def test_the_body_and_the_heads_weight_give_the_logits(saved):
    model, processor = m4.load(saved)
    batch = processor(text="<image>a <mine>", images=make_image(0), return_tensors="pt")
    expected = model(**batch).logits[..., : model.config.num_tokens]
    hidden = model.base_model(**batch).last_hidden_state
    torch.testing.assert_close(hidden @ model.get_output_embeddings().weight.T, expected)


def test_the_example_follows_a_run(config, tmp_path, monkeypatch):
    train(config, tmp_path / "run", "train.steps=1")
    monkeypatch.setattr(sys, "argv", ["dpo.py", str(tmp_path / "run/final"), str(tmp_path / "dpo")])
    trained = runpy.run_path(ROOT / "examples/dpo.py")["model"]
    loaded, before = (m4.load(tmp_path / name)[0].connector.resampler.latents for name in ("dpo", "run/final"))
    assert torch.equal(loaded, trained.connector.resampler.latents) and not torch.equal(loaded, before)
