"""Cross-entropy over learned positions, a chunk at a time, so that the logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers import PreTrainedModel

from m4.compat.transformers import body_of
from m4.models.language.traits import LogitTransform

IGNORE_INDEX = -100
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class Objective:
    """The sum over tokens of `weight * (cross-entropy + z_loss * log(Z)²)`, with the cross-entropies beside it."""

    targets: Tensor
    weights: Tensor
    # Columns from here on only pad the vocabulary.
    num_tokens: int
    z_loss: float = 0.0
    transform: LogitTransform = LogitTransform()  # noqa: RUF009 (frozen)

    def __call__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None) -> Any:
        """The reduction for `DecoupledLinear.forward`."""
        return _ChunkedLoss.apply(hidden, weight, bias, added, self, torch.is_grad_enabled())

    def of_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The same from a model's finished logits."""
        logits = logits[:, : self.num_tokens].float()
        losses = F.cross_entropy(logits, self.targets, reduction="none")
        return (self.weights * (losses + self.z_loss * logits.logsumexp(-1).square())).sum(), losses.detach()


@dataclass(frozen=True)
class Targets:
    """What the loss is asked for. `learned` numbers the tokens whose `labels` count, through all rows."""

    labels: Tensor
    learned: Tensor
    # For each of those, the token from which it is predicted.
    predicting: Tensor
    weights: Tensor | None
    denominator: Tensor | float | None
    num_tokens: int
    z_loss: float


def language_loss(
    model: PreTrainedModel, inputs: dict[str, Any], targets: Targets, transform: LogitTransform | None
) -> tuple[Any, dict[str, Tensor]]:
    """Run the language model. Returns its output, and the loss with each token's cross-entropy."""

    def picked(values: Tensor, tokens: Tensor = targets.learned) -> Tensor:
        return values.flatten(0, 1).index_select(0, tokens.to(values.device))

    labels = picked(targets.labels)
    weights = torch.ones_like(labels) if targets.weights is None else picked(targets.weights)
    objective = Objective(labels, weights.float(), targets.num_tokens, targets.z_loss, transform or LogitTransform())
    balances_experts = getattr(model.config, "output_router_logits", False)
    if transform is None:
        output = model(**inputs)
        total, losses = objective.of_logits(picked(output.logits, targets.predicting))
    else:
        if balances_experts:
            output = model(**inputs | {"logits_to_keep": 1, "output_hidden_states": True})
            hidden = output.hidden_states[-1]
        else:
            output = body_of(model)(**inputs)
            hidden = output[0]
        total, losses = model.get_output_embeddings()(picked(hidden, targets.predicting), objective)
    if balances_experts:
        total = total + model.config.router_aux_loss_coef * output.aux_loss * len(labels)
    token_losses = losses.new_zeros(targets.labels.numel()).index_copy_(0, targets.learned, losses)
    count = len(labels) if targets.denominator is None else targets.denominator
    loss = total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
    return output, {"loss": loss, "token_losses": token_losses.view(targets.labels.shape)}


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
        objective: Objective,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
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
        step = max(1, LOGITS_PER_CHUNK.get(hidden.device.type, LOGITS_PER_CHUNK["cpu"]) // objective.num_tokens)
        # One buffer, worked on in place: a fresh tensor of this size costs as much as the product that fills it.
        buffer = losses.new_empty(min(step, len(hidden)), objective.num_tokens)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            targets, weights = objective.targets[rows, None], objective.weights[rows, None]
            logits = buffer[: len(targets)]
            _project(hidden[rows], weight, bias, out=logits[:, :split])
            if added is not None:
                logits[:, split:] = added[rows, : objective.num_tokens - split]
            logits = objective.transform(logits)
            cap = objective.transform.cap
            slope = 1 - (logits / cap).square() if training and cap else None
            right, highest = logits.gather(1, targets), logits.amax(-1, keepdim=True)
            odds = logits.sub_(highest).exp_()
            all_odds = odds.sum(-1, keepdim=True)
            log_z = highest + all_odds.log()
            cross_entropy = log_z - right
            losses[rows] = cross_entropy[:, 0]
            total += (weights * (cross_entropy + objective.z_loss * log_z.square())).sum()
            if not training:
                continue

            weights = weights * objective.transform.scale
            d_logits = odds.mul_(weights * (1 + 2 * objective.z_loss * log_z) / all_odds)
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
                d_added[rows, : objective.num_tokens - split] = d_logits[:, split:]
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(losses)
        return total, losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return (*(None if saved is None else (saved * d_total).to(dtype) for saved, dtype in gradients), None, None)
