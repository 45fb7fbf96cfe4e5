"""One device, or a whole copy of the model on each of several, through accelerate."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from m4.distributed import ranks
from m4.errors import UsageError
from m4.models.vloom import VLOOMForCausalLM
from m4.training.config.settings import TrainSettings
from m4.training.engines import guarded
from m4.training.optimizer import MOMENTS, create_moments, make_optimizer, trainable


class ReplicatedEngine:
    def __init__(
        self, model: VLOOMForCausalLM, settings: TrainSettings, device: torch.device, dtype: torch.dtype
    ) -> None:
        # An earlier run in this process would fix the device.
        AcceleratorState._reset_state(reset_partial_state=True)
        self.accelerator = Accelerator(
            cpu=device.type == "cpu",
            mixed_precision="no",
            # An encoder's pooler gets no gradient, nor may an expert.
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )
        if self.accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
            raise UsageError("Launch without accelerate's DeepSpeed or FSDP plugin, and set train.zero_stage instead.")
        self.settings, self.device, self.dtype = settings, device, dtype
        self.parameters = trainable(model)
        for parameter in self.parameters.values():
            parameter.data = parameter.data.float()
        self.model = self.accelerator.prepare_model(model.to(device))
        if self.accelerator.num_processes != ranks.world_size():
            raise UsageError("accelerate does not see the other ranks. Launch with torchrun, deepspeed or srun.")
        self.optimizer = make_optimizer(model, settings)
        create_moments(self.optimizer, list(self.parameters.values()), updates=0)

    def forward(self, **inputs: Any) -> Any:
        with torch.no_grad(), self.autocast():
            return self.model(**inputs)

    def accumulate(self, inputs: dict[str, Any], last: bool) -> Any:
        with nullcontext() if last else self.accelerator.no_sync(self.model):
            with self.autocast():
                output = self.model(**inputs)
            # DDP averages over ranks.
            (guarded(output.loss) * ranks.world_size()).backward()
        return output

    def update(self, lr_factor: float) -> float | None:
        for parameter in self.parameters.values():
            # Under ZeRO an unused parameter gets zeros, and so momentum and decay. The same here.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm or float("inf"))
        finite = bool(norm.isfinite())
        if finite:
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_factor
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm) if finite else None

    def read(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return parameter.detach() if kind == "weights" else self.optimizer.state[parameter][kind]

    def restore(self, read: Callable[[str, str], Tensor], updates: int) -> None:
        for name, parameter in self.parameters.items():
            self.optimizer.state[parameter]["step"].fill_(updates)
            for kind in ("weights", *MOMENTS):
                self.read(parameter, kind).copy_(read(name, kind))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
