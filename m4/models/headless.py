"""A model without its head, for libraries that take the loss from hidden states and the head's weight, as TRL does."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from m4.compat.transformers import body_of


class Body(nn.Module):
    """What transformers calls a `base_model`: from text and images to the last hidden states."""

    _tp_plan = _pp_plan = None

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        self.model.runs_headless = True
        outputs: list[Any] = []
        first_token = torch.zeros(1, dtype=torch.long, device=self.model.device)
        with body_of(self.model.language_model).register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.model.forward(*args, **kwargs | {"logits_to_keep": first_token})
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
