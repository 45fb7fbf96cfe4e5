"""Building a run's objective, and taking its loss on a micro-batch."""

from torch import Tensor

from m4.code import Code, blamed
from m4.config.settings import RunSettings
from m4.data.batching.collate import Batch
from m4.errors import UsageError
from m4.families import Family
from m4.objectives import Objective, Policy
from m4.objectives.sft import SFT
from m4.parallel.engine import Losses

KEY = "train.objective"


def build_objective(run: RunSettings) -> Objective:
    named = run.train.objective
    if not isinstance(named, Code):
        return SFT(run.train.z_loss)
    kind = named.load(KEY, Objective)
    if kind.loss is Objective.loss:
        raise UsageError(f"{KEY}: {named.own_name} needs a method loss(self, policy, batch).")
    with blamed(KEY, f"cannot build {named.own_name}"):
        objective = kind(**run.train.objective_params)
    if not objective.uses_weights and any(source.loss_weight != 1 for source in run.data.train):
        raise UsageError(
            f"{KEY}: {named.own_name} does not use a source's loss_weight. Multiply by batch.weights in its loss, and "
            "set uses_weights = True in the class."
        )
    return objective


def losses_of(objective: Objective, family: Family, batch: Batch, count: int = 1, learned_tokens: int = 1) -> Losses:
    """`count` and `learned_tokens` are the whole step's. Call this through an engine."""
    policy = Policy(family)
    loss, name = objective.loss(policy, batch), type(objective).__name__
    if not isinstance(loss, Tensor) or loss.ndim or policy.scores is None:
        raise UsageError(f"{KEY}: the loss of {name} must ask the policy about the batch, and return a sum.")
    scores = policy.scores
    minimised = loss / max(1, count) + scores.auxiliary / max(1, learned_tokens)
    return Losses(minimised, scores.cross_entropy, scores.scalars)
