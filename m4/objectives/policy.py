"""A model as an objective sees it."""

from torch import Tensor

from m4.data.batching.collate import Batch
from m4.families import Family
from m4.models.language.loss import CrossEntropy, LogProbs, Reduction, Scores


class Policy:
    """Each call runs the model on the batch, and none holds all of its logits. Every rank must make the same calls."""

    def __init__(self, family: Family) -> None:
        self._family = family
        # Those of the first call, which stand for the micro-batch in the metrics.
        self.scores: Scores | None = None

    def logprobs(self, batch: Batch) -> Tensor:
        """The log-probability of each of `batch.targets`, in fp32 and with a gradient."""
        return self._reduced(batch, LogProbs(batch.targets))

    def cross_entropy(self, batch: Batch, weights: Tensor, z_loss: float = 0.0) -> Tensor:
        """The sum of `-weights * logprobs`, with any z-loss. It spares the backward pass one product with the head."""
        return self._reduced(batch, CrossEntropy(batch.targets, weights, z_loss))

    def _reduced(self, batch: Batch, reduction: Reduction) -> Tensor:
        scores = self._family.score(batch, reduction)
        self.scores = self.scores or scores
        return scores.value
