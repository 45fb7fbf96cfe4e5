"""A user's own objective, against the default one and against dense logits."""

import runpy

import pytest
import torch
from torch.testing import assert_close

import m4
from m4.config.file import load_run
from m4.families.choice import build_family
from m4.models.language import loss
from m4.objectives import Policy
from m4.training.preview import Preview
from tests.distributed.test_engines import SHARDED, on_two_ranks
from tests.runs import ROOT, column, train, vloom
from tests.stock_models import save_stock
from tests.tiny import TOKENS, gradients

OWN = "train.objective=tests.own_parts:Likelihood"
UNFROZEN = "model.freeze_text_layers=false", "model.freeze_lm_head=false"


@pytest.mark.parametrize("family", ["composed", "stock"])
def test_the_summed_logprobs_give_the_defaults_losses_alone_and_under_zero3(config, tmp_path, family):
    words = [*UNFROZEN, "train.steps=3", "train.adam_eps=1e-4"]
    if family == "stock":
        save_stock("gemma3", tmp_path / "base")
        words = [f"model={{pretrained: {tmp_path / 'base'}}}", "data.seq_len=48", *words]
    expected = train(config, tmp_path / "default", *words)
    found = on_two_ranks(config, {"sharded": [OWN, *SHARDED]}, words) | {
        "alone": train(config, tmp_path / "own", *words, OWN)
    }
    for lines in found.values():
        for metric in ("loss", "objective"):
            assert column(lines, metric) == pytest.approx(column(expected, metric), abs=1e-5)


@pytest.mark.parametrize(
    "words",
    [
        ["model.architecture=tests.own_parts:AddsALoss"],
        [f"model.architecture={ROOT}/examples/own_architecture.py:QueryModel"],
        ["model.language_model_name={mixtral}", "model.language_model_params.output_router_logits=true", *UNFROZEN],
    ],
    ids=["subclass", "architecture", "experts"],
)
def test_what_a_model_adds_to_its_loss_is_added_to_any_objective(config, backbones, tmp_path, words):
    words = ["train.steps=2", *(word.format(mixtral=backbones.language("mixtral")) for word in words)]
    expected, lines = train(config, tmp_path / "default", *words), train(config, tmp_path / "own", *words, OWN)
    assert expected[0]["objective"] > expected[0]["loss"] + 1e-4
    for metric in ("loss", "objective", "grad_norm"):
        assert column(lines, metric) == pytest.approx(column(expected, metric), rel=1e-4)


def test_the_focal_loss_has_the_gradient_of_dense_logits_without_holding_them(config, backbones, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 3 * TOKENS + 50)
    run = load_run(config, [f"model.language_model_name={backbones.language('gemma2')}", *UNFROZEN])
    family = build_family(run, torch.float32, None)
    model, batch = family.model, family.collator(run.data.train)(Preview(run).rows(3))
    saved, focal = [], runpy.run_path(ROOT / "examples/focal_loss.py")["Focal"](gamma=3)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.shape) or tensor, lambda each: each
    ):
        found = focal.loss(Policy(family), batch)
    found.backward()
    chunked = gradients(model)
    assert not [shape for shape in saved if len(shape) > 1 and shape[-1] >= TOKENS and shape[0] == len(batch.targets)]

    inputs = {name: batch.inputs[name] for name in ("input_ids", "position_ids")}
    logits = model(**inputs, **batch.images.inputs(family.encoder.image_processor)).logits[0, :-1]
    labels = batch.inputs["labels"][0, 1:]
    chances = logits[labels != -100].softmax(-1).gather(1, labels[labels != -100, None])
    (expected := -((1 - chances) ** 3 * chances.log()).sum()).backward()
    assert_close(found, expected)
    assert_close(chunked, gradients(model), rtol=1e-3, atol=1e-4)


class PerDocument(m4.Objective):
    uses_weights = True

    def __init__(self, scale):
        self.scale = scale

    def loss(self, policy, batch):
        return -self.scale * (batch.weights * policy.logprobs(batch)).sum()

    def count(self, batch):
        return batch.tally.total("documents")


def test_the_count_and_the_weights_are_the_objectives_and_the_loss_stays_the_cross_entropy(config, tmp_path):
    (default,) = train(config, tmp_path / "default", "train.steps=1")
    words = f"train.objective={__file__}:PerDocument", "train.objective_params.scale=3", "data.train.0.loss_weight=0.5"
    (line,) = train(config, tmp_path / "own", "train.steps=1", *words)
    assert line["loss"] == pytest.approx(default["loss"])
    assert line["objective"] == pytest.approx(1.5 * default["loss"] * line["learned_tokens"] / line["documents"])


class ForgetsToSum(m4.Objective):
    def loss(self, policy, batch):
        return -policy.logprobs(batch)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.objective=stf"], "'stf' is not one of sft"),
        (["train.objective=torch.nn:Linear"], "not a subclass of Objective"),
        (["train.objective_params.gamma=2"], "sft takes no objective_params"),
        ([OWN, "train.objective_params.gamma=2"], "train.objective: cannot build Likelihood"),
        ([OWN, "train.z_loss=0.1"], "train.z_loss belongs to sft"),
        ([OWN, "data.train.0.loss_weight=2"], "Likelihood does not use a source's loss_weight"),
        ([OWN, "model.architecture=tests.own_parts:GivesOnlyALoss"], "train.objective needs logits"),
        ([f"train.objective={__file__}:ForgetsToSum"], "return a sum"),
    ],
)
def test_an_objective_that_cannot_work_is_refused_before_any_step(config, tmp_path, capsys, words, message):
    assert vloom("train", config, *words) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.glob("run/checkpoints/*"))
