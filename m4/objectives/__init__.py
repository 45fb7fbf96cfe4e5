"""What a run minimises."""

from torch import Tensor

from m4.data.batching.collate import Batch
from m4.objectives.policy import Policy


class Objective:
    """A subclass is built as `cls(**train.objective_params)`, and works with every model and under every engine."""

    # Whether `loss` multiplies by `batch.weights`. If not, a source with a `loss_weight` is refused.
    uses_weights = False

    def loss(self, policy: Policy, batch: Batch) -> Tensor:
        """A sum over one micro-batch, which may be empty. The trainer divides it by the step's `count`."""
        raise NotImplementedError

    def count(self, batch: Batch) -> int:
        """How many things `loss` sums over. A step's count is that of all its micro-batches, on all ranks."""
        return len(batch.targets)
