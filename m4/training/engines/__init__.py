"""What runs a model and its optimiser: accelerate, or DeepSpeed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from m4.training.optimizer import MOMENTS

# What training changes about a parameter.
STATE_KINDS = ("weights", *MOMENTS)


class Engine(Protocol):
    """Every rank makes the same calls in the same order."""

    def autocast(self) -> AbstractContextManager[Any]:
        """For calling the model, or a part of it, directly."""

    def forward(self, **inputs: Any) -> Any:
        """Run the model without gradients."""

    def accumulate(self, inputs: dict[str, Any], last: bool) -> Any:
        """Run the model and add its loss's gradient to the step's. Gradients are summed over ranks."""

    def update(self, lr_factor: float) -> float | None:
        """Finish the step and return the gradient's norm; if that is not finite, change nothing and return None."""

    def read(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """One of `STATE_KINDS`, whole and in fp32."""

    def restore(self, read: Callable[[str, str], Tensor], updates: int) -> None:
        """Set the moments and fp32 weights from `read(name, kind)`. The model holds those weights already."""


def guarded(loss: Tensor) -> Tensor:
    """The same loss, except that an infinite one gets NaN gradients, which no engine applies."""
    return loss * (1 + 0 * loss.detach())
