"""TRL's trainers replace a model's `forward` with one that calls its body, and then reads its head's weight."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from m4.compat.transformers import body_of


def is_in_trl(model: nn.Module) -> bool:
    forward = vars(model).get("forward")
    # accelerate wraps it for mixed precision.
    forward = vars(model).get("_original_forward", forward)
    return getattr(getattr(forward, "__code__", None), "co_name", None) == "_fused_forward"


def run_without_head(model: Any, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
    """With the images, which the language model's body alone would not get."""
    outputs: list[Any] = []
    with body_of(model.language_model).register_forward_hook(lambda _, __, output: outputs.append(output)):
        type(model).forward(model, *args, **kwargs | {"logits_to_keep": 1})
    return outputs[0]


class WholeHead(nn.Module):
    """A decoupled head's pretrained and added rows as one weight, through which gradients reach both."""

    def __init__(self, head: Any, rows: int) -> None:
        super().__init__()
        self.head, self.rows = head, rows

    @property
    def weight(self) -> Tensor:
        return self._joined("weight")

    @property
    def bias(self) -> Tensor | None:
        return None if self.head.bias is None else self._joined("bias")

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)[..., : self.rows]

    def _joined(self, name: str) -> Tensor:
        parts = [self.head, *([self.head.additional_fc] if self.head.out_additional_features else [])]
        return torch.cat([getattr(part, name) for part in parts])[: self.rows]
