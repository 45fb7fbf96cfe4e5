"""One device, or a whole copy of the model on each of several."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from m4.compat.torch import BatchNorm, step_unless
from m4.devices import map_leaves
from m4.errors import UsageError
from m4.models.parts import trainable
from m4.parallel import ranks
from m4.parallel.engine import Losses, LossOf, Root, guarded, set_rates
from m4.parallel.optimizer_state import placed


class ReplicatedEngine:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        if any(os.environ.get(f"ACCELERATE_USE_{plugin}") == "true" for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM")):
            raise UsageError("Launch without accelerate's DeepSpeed or FSDP plugin, and set train.zero_stage instead.")
        self.optimizer, self.max_grad_norm, self.device, self.dtype = optimizer, max_grad_norm, device, dtype
        self.root: nn.Module = Root(model)
        self.parameters = list(trainable(model).values())
        for parameter in self.parameters:
            parameter.data = parameter.data.float()
        for module in model.modules():
            # Its statistics must have the dtype of its weight.
            if isinstance(module, BatchNorm) and trainable(module):
                module.float()
        model.to(device)
        # Some optimisers make their state at once, while the weights are still on the host and perhaps in bf16.
        self.write_states(lambda parameter: map_leaves(optimizer.state[parameter], Tensor, _unrounded))

    def replicate(self, trial: LossOf | None) -> None:
        """Join the other ranks. Searching for unused parameters costs time in every step, so any trial decides."""
        unused = True
        if trial:
            with self.autocast():
                objective = trial().objective
            objective.backward()
            # An encoder's pooler gets no gradient, nor may an expert.
            unused = any(ranks.gather(any(parameter.grad is None for parameter in self.parameters)))
            self.optimizer.zero_grad()
        # Its successor needs torch 2.13, and also copies buffers at the start.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        self.root = DistributedDataParallel(
            self.root, broadcast_buffers=False, find_unused_parameters=unused, gradient_as_bucket_view=True
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def evaluate(self, loss_of: LossOf) -> Losses:
        with torch.no_grad(), self.autocast():
            return self.root(loss_of)

    def accumulate(self, loss_of: LossOf, last: bool) -> Losses:
        with self.root.no_sync() if isinstance(self.root, DistributedDataParallel) and not last else nullcontext():
            with self.autocast():
                losses = self.root(loss_of)
            # DDP averages over ranks.
            (guarded(losses.objective) * ranks.world_size()).backward()
        return losses

    def update(self, lr_factor: float) -> Tensor:
        for parameter in self.parameters:
            # Under ZeRO an unused parameter gets zeros, and so momentum and decay. The same here.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm or float("inf"))
        set_rates(self.optimizer, lr_factor)
        step_unless(self.optimizer, ~norm.isfinite())
        # DDP's gradients lie in its buckets. Dropped, they would come back as a second copy.
        self.optimizer.zero_grad(set_to_none=not isinstance(self.root, DistributedDataParallel))
        return norm

    def read(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def write(self, parameter: nn.Parameter, value: Tensor) -> None:
        parameter.detach().copy_(value)

    def read_state(self, parameter: nn.Parameter) -> dict[str, Any]:
        return self.optimizer.state[parameter]

    def write_states(self, state_of: Callable[[nn.Parameter], dict[str, Any]]) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                self.optimizer.state[parameter] = placed(state_of(parameter), group, self.device)

    def close(self) -> None:
        self.optimizer.zero_grad()


def _unrounded(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
