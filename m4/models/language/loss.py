"""From hidden states to the scores of learned tokens, a chunk at a time, so that the logits never exist at once."""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from m4.compat.transformers import body_of
from m4.models.language.traits import LogitTransform

IGNORE_INDEX = -100
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class Head:
    """How a model's logits follow from its head's product."""

    # Columns from here on only pad the vocabulary.
    num_tokens: int
    # None if only the model's own forward can make its logits.
    transform: LogitTransform | None

    def chunk_size(self, device: torch.device) -> int:
        return max(1, LOGITS_PER_CHUNK.get(device.type, LOGITS_PER_CHUNK["cpu"]) // self.num_tokens)


class Reduction(Protocol):
    """What is wanted of the logits. Each method gives that, and beside it every target's cross-entropy."""

    def of_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]: ...

    def of_hidden(
        self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`added` are the logits of the added rows."""


@dataclass(frozen=True)
class CrossEntropy:
    """The sum over tokens of `weight * (cross-entropy + z_loss * log(Z)²)`."""

    targets: Tensor
    weights: Tensor
    z_loss: float = 0.0

    def of_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        losses = F.cross_entropy(logits := logits.float(), self.targets, reduction="none")
        return (self.weights * (losses + self.z_loss * logits.logsumexp(-1).square())).sum(), losses.detach()

    def of_hidden(
        self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return _ChunkedLoss.apply(hidden, weight, bias, added, self, head, torch.is_grad_enabled())


@dataclass(frozen=True)
class LogProbs:
    """Each target's log-probability. What follows is not known yet, so the backward pass makes the logits again."""

    targets: Tensor

    def of_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        losses = F.cross_entropy(logits.float(), self.targets, reduction="none")
        return -losses, losses.detach()

    def of_hidden(
        self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        def losses_of(hidden: Tensor, added: Tensor, targets: Tensor) -> Tensor:
            assert head.transform
            logits = torch.cat([F.linear(hidden, weight, bias).float(), added.float()], dim=1)
            return F.cross_entropy(head.transform(logits[:, : head.num_tokens]), targets, reduction="none")

        size, added = head.chunk_size(hidden.device), hidden.new_empty(len(hidden), 0) if added is None else added
        chunks = zip(hidden.split(size), added.split(size), self.targets.split(size), strict=True)
        losses = torch.cat(
            [checkpoint(losses_of, *each, use_reentrant=False, preserve_rng_state=False) for each in chunks]
        )
        return -losses, losses.detach()


@dataclass(frozen=True)
class Scores:
    # What the reduction gave.
    value: Tensor
    # Of each target, without a gradient.
    cross_entropy: Tensor
    # What the model itself adds to any loss, such as its experts' balancing. It is a sum over the targets.
    auxiliary: Tensor | float = 0.0
    # What the model reports of itself. Whether this is None is the same on all ranks.
    scalars: dict[str, Tensor] | None = None
    output: Any = field(default=None, repr=False)


def score(
    model: PreTrainedModel, head: Head, inputs: dict[str, Any], predicting: Tensor, reduction: Reduction
) -> Scores:
    """Run a causal model of transformers'. `predicting` numbers, through all rows, the token before each target."""
    balances_experts = getattr(model.config, "output_router_logits", False)
    if head.transform is None:
        output = model(**inputs)
        value, losses = reduction.of_logits(picked(output.logits, predicting)[:, : head.num_tokens])
    else:
        if balances_experts:
            output = model(**inputs | {"logits_to_keep": 1, "output_hidden_states": True})
            hidden = output.hidden_states[-1]
        else:
            output = body_of(model)(**inputs)
            hidden = output[0]
        value, losses = model.get_output_embeddings()(picked(hidden, predicting), partial(reduction.of_hidden, head))
    auxiliary = model.config.router_aux_loss_coef * output.aux_loss * len(predicting) if balances_experts else 0.0
    return Scores(value, losses, auxiliary, output=output)


def picked(values: Tensor, tokens: Tensor) -> Tensor:
    """The entries of (rows, length, ...) values for these tokens, which are numbered through all rows."""
    return values.flatten(0, 1).index_select(0, tokens.to(values.device))


def spread(values: Tensor, tokens: Tensor, shape: torch.Size) -> Tensor:
    """The reverse of `picked`, with zeros for the other tokens."""
    return values.new_zeros(shape.numel()).index_copy_(0, tokens, values).view(shape)


@dataclass(frozen=True)
class LossKeywords:
    """What a caller may pass beside `labels`. As in transformers, they travel among the other keywords."""

    # What the sum over the labels is divided by. Default: their number.
    num_items_in_batch: Tensor | float | None = None
    loss_weights: Tensor | None = None
    z_loss: float = 0.0
    return_logits: bool | None = None

    @classmethod
    def taken_from(cls, keywords: dict[str, Any]) -> Self:
        return cls(**{each.name: keywords.pop(each.name) for each in fields(cls) if each.name in keywords})

    def cross_entropy(self, labels: Tensor, learned: Tensor) -> CrossEntropy:
        weights = torch.ones_like(labels) if self.loss_weights is None else self.loss_weights
        return CrossEntropy(picked(labels, learned), picked(weights, learned).float(), self.z_loss)

    def mean(self, scores: Scores) -> Tensor:
        count = len(scores.cross_entropy) if self.num_items_in_batch is None else self.num_items_in_batch
        return (scores.value + scores.auxiliary) / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if hidden.dtype == weight.dtype == out.dtype and not torch.is_autocast_enabled(out.device.type):
        torch.mm(hidden, weight.T, out=out)
        if bias is not None:
            out += bias
    else:
        out.copy_(F.linear(hidden, weight, bias))


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while a chunk's logits are at hand: nothing is recomputed, nothing large is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        added: Tensor | None,
        loss: CrossEntropy,
        head: Head,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        assert head.transform
        inputs = (hidden, weight, bias, added)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        gradients: list[Any] = [
            torch.zeros_like(tensor, dtype=torch.float32) if training and needed and tensor is not None else None
            for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        d_hidden, d_weight, d_bias, d_added = gradients
        split, autocasts = len(weight), torch.is_autocast_enabled(hidden.device.type)
        losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
        total = losses.new_zeros(())
        step = head.chunk_size(hidden.device)
        # One buffer, worked on in place: a fresh tensor of this size costs as much as the product that fills it.
        buffer = losses.new_empty(min(step, len(hidden)), head.num_tokens)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            targets, weights = loss.targets[rows, None], loss.weights[rows, None]
            logits = buffer[: len(targets)]
            _project(hidden[rows], weight, bias, out=logits[:, :split])
            if added is not None:
                logits[:, split:] = added[rows, : head.num_tokens - split]
            logits = head.transform(logits)
            cap = head.transform.cap
            slope = 1 - (logits / cap).square() if training and cap else None
            right, highest = logits.gather(1, targets), logits.amax(-1, keepdim=True)
            odds = logits.sub_(highest).exp_()
            all_odds = odds.sum(-1, keepdim=True)
            log_z = highest + all_odds.log()
            cross_entropy = log_z - right
            losses[rows] = cross_entropy[:, 0]
            total += (weights * (cross_entropy + loss.z_loss * log_z.square())).sum()
            if not training:
                continue

            weights = weights * head.transform.scale
            d_logits = odds.mul_(weights * (1 + 2 * loss.z_loss * log_z) / all_odds)
            d_logits.scatter_add_(1, targets, -weights)
            if slope is not None:
                d_logits *= slope
            d_pretrained = d_logits[:, :split].to(weight.dtype)
            if d_hidden is not None:
                d_hidden[rows] = d_pretrained @ weight
            if d_weight is not None and d_weight.dtype == weight.dtype == hidden.dtype and not autocasts:
                d_weight.addmm_(d_pretrained.T, hidden[rows])
            elif d_weight is not None:
                d_weight += d_pretrained.T @ hidden[rows].to(weight.dtype)
            if d_bias is not None:
                d_bias += d_logits[:, :split].sum(0)
            if d_added is not None:
                d_added[rows, : head.num_tokens - split] = d_logits[:, split:]
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(losses)
        return total, losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return (
            *(None if saved is None else (saved * d_total).to(dtype) for saved, dtype in gradients),
            None,
            None,
            None,
        )
