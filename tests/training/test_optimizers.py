"""Built-in optimisers and users' own: their steps, their saved state, and which can be sharded."""

import pytest
import torch
from torch.testing import assert_close

from m4.config.file import load_run
from m4.training.callback import Callback
from m4.training.run import train as train_run
from tests.distributed.test_engines import ENGINES, assert_same_run, cut_back, on_two_ranks
from tests.runs import column, train, vloom


class Lion(torch.optim.Optimizer):
    """Softened, so that rounding cannot flip a sign."""

    def __init__(self, params, lr, decay=0.9):
        super().__init__(params, {"lr": lr, "decay": decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["trace"] = state.get("trace", torch.zeros_like(weight)).lerp(weight.grad, 1 - group["decay"])
                weight -= group["lr"] * (300 * state["trace"]).tanh() / state["count"] ** 0.2


class KeepsStateEverywhere(torch.optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0.0) + 0.5
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0) + 1
            for weight in group["params"]:
                history = self.state[weight].setdefault("history", [])
                history[:] = [*history[-1:], weight.grad.norm()]
                scale = (self.calls + group["seen"] + self.state["total"]) / (1 + sum(history))
                weight.grad *= scale * (1 + torch.rand(()))
        super().step()


class HidesItsState(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.counter = iter(range(1, 10**6))

    def step(self):
        self.param_groups[0]["params"][0].grad *= next(self.counter)
        super().step()


def choose(name, params="{}"):
    return f"train.optimizer={name if ':' in name or name.islower() else f'{__name__}:{name}'}", (
        f"train.optimizer_params={params}"
    )


@pytest.mark.parametrize(
    "name", ["muon", "adamw_8bit", "torch.optim:Adafactor", "torch.optim:Adagrad", "KeepsStateEverywhere"]
)
def test_any_optimiser_resumes_bit_exactly(config, tmp_path, name):
    # Wide enough for some of the state to be quantised.
    options = *choose(name), "model.cross_attention_intermediate_size=160", "train.steps=7"
    expected = train(config, tmp_path / "run", *options)
    cut_back(tmp_path / "run", tmp_path / "again", 4)
    assert column(train(config, tmp_path / "again", *options)) == column(expected)
    assert column(expected)[1:] != column(train(config, tmp_path / "adamw", *options[2:]))[1:]


def test_muon_is_torchs_on_hidden_matrices_and_adamw_on_the_rest(config):
    class Twin(Callback):
        def on_start(self, run):
            self.weights = {name: weight for name, weight in run.model.named_parameters() if weight.requires_grad}
            self.copies = {name: torch.nn.Parameter(weight.detach().clone()) for name, weight in self.weights.items()}
            hidden = [copy for name, copy in self.copies.items() if copy.ndim == 2 and "additional" not in name]
            rest = [copy for name, copy in self.copies.items() if copy.ndim != 2 or "additional" in name]
            self.optimizers = (
                torch.optim.Muon(hidden, 3e-3, weight_decay=0, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
                torch.optim.AdamW(rest, 3e-3, (0.9, 0.95), weight_decay=0),
            )
            run.engine.optimizer.register_step_pre_hook(self.take_gradients)

        def take_gradients(self, *_):
            for name, copy in self.copies.items():
                copy.grad = self.weights[name].grad.clone()

        def on_step(self, run, metrics):
            for optimizer in self.optimizers:
                optimizer.step()
            assert_close(self.weights, self.copies)

    plain = "train.schedule=constant", "train.weight_decay=0", "train.steps=3"
    assert train_run(load_run(config, [*choose("muon", "{momentum: 0.8}"), *plain]), [Twin()]) == "finished"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(
            ((*choose(name), "train.zero_stage=1"), "does not treat each weight by itself")
            for name in ("muon", "adamw_8bit", "torch.optim:Adafactor", "KeepsStateEverywhere")
        ),
        (choose("HidesItsState"), "HidesItsState could not be resumed exactly"),
        (choose("torch.optim:SGD", "{momentun: 0.9}"), "unexpected keyword argument 'momentun'"),
        (choose("torch.optim:LBFGS"), "LBFGS failed in a trial"),
        (choose("torch.nn:Linear"), "is not a subclass of Optimizer"),
        (choose("torch.optim:Adamm"), "cannot import torch.optim:Adamm"),
        (choose("moun"), "Did you mean 'muon'"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused_before_anything_is_saved(config, capsys, overrides, message):
    assert vloom("plan" if "train.zero_stage=1" in overrides else "train", config, *overrides) == 1
    error = capsys.readouterr().err
    assert error.startswith("Error: train.optimizer") and message in error and error.count("\n") == 1
    assert not (config.parent / "run/frozen").exists()


def test_the_optimiser_cannot_change_on_a_resume(config, tmp_path, capsys):
    train(config, tmp_path / "run", "train.steps=1")
    assert vloom("train", config, *choose("muon")) == 1
    assert "train.optimizer was 'adamw' and is 'muon'" in capsys.readouterr().err


@pytest.mark.slow
def test_elementwise_optimisers_resume_between_one_process_and_every_engine(config, tmp_path):
    cases = {
        "lion": (choose("Lion"), ("ddp", "zero1", "zero3")),
        "sgd": (choose("torch.optim:SGD", "{momentum: 0.9}"), ("zero2",)),
        "nadam": (choose("torch.optim:NAdam"), ("zero3",)),
        "adagrad": (choose("torch.optim:Adagrad"), ("zero2", "zero3")),
        "8bit": ((*choose("adamw_8bit"), "model.cross_attention_intermediate_size=160", "train.lr=3e-4"), ("ddp",)),
    }
    expected, runs = {}, {}
    for name, (options, engines) in cases.items():
        expected[name] = train(config, tmp_path / name, *options)
        for engine in engines:
            cut_back(tmp_path / name, tmp_path / f"{name}-{engine}", 4)
            runs[f"{name}-{engine}"] = [*options, *ENGINES[engine]]
    runs["lion-zero2-from-the-start"] = [*cases["lion"][0], *ENGINES["zero2"]]
    for run, lines in on_two_ranks(config, runs).items():
        name = run.partition("-")[0]
        assert_same_run(lines, expected[name], run)
        cut_back(tmp_path / run, tmp_path / f"{run}-back", 8)
        assert_same_run(train(config, tmp_path / f"{run}-back", *cases[name][0]), expected[name], run)
