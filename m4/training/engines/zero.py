"""DeepSpeed's ZeRO stages 1 to 3."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from m4.compat.deepspeed import link_optimizer_state, skip_shared_memory_op
from m4.distributed import ranks, zero
from m4.distributed.devices import send
from m4.errors import extra
from m4.training.engines import Losses, LossOf, guarded
from m4.training.engines.zero_config import buffer_sizes
from m4.training.optimizer import create_moments, set_rates, trainable


@contextmanager
def zero_enabled(config: dict[str, Any]) -> Iterator[None]:
    """Inside, DeepSpeed shares our process group, and under stage 3 models are built sharded."""
    deepspeed = extra("deepspeed", "deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    skip_shared_memory_op()
    deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False)
    # transformers keeps only a weak reference to it.
    _alive = HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()


class ZeroEngine:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        import deepspeed

        self.optimizer, self.stage = optimizer, config["zero_optimization"]["stage"]
        self.accumulation = config["gradient_accumulation_steps"]
        sizes = buffer_sizes(zero.full_size(model.parameters()), zero.full_size(trainable(model).values()))
        config = deepcopy(config)
        config["zero_optimization"] = sizes | config["zero_optimization"]
        self.engine, self.sharder, _, _ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config, dist_init_required=False
        )
        if self.stage == 3:
            create_moments(optimizer, self.sharder.fp32_partitioned_groups_flat)
        else:
            create_moments(optimizer, [group["params"][0] for group in optimizer.param_groups])
            link_optimizer_state(self.sharder)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def evaluate(self, loss_of: LossOf) -> Losses:
        with torch.no_grad():
            return loss_of(self.engine)

    def accumulate(self, loss_of: LossOf, last: bool) -> Losses:
        losses = loss_of(self.engine)
        # DeepSpeed averages over ranks and micro-batches.
        self.engine.backward(guarded(losses.objective) * ranks.world_size() * self.accumulation)
        if not last:
            self.engine.step()
        return losses

    def update(self, lr_factor: float) -> Tensor:
        set_rates(self.optimizer, lr_factor)
        self.engine.step()
        norm = self.engine.get_global_grad_norm() if self.engine.was_step_applied() else torch.nan
        return send(torch.as_tensor(norm), self.engine.device)

    def read(self, parameter: nn.Parameter, kind: str) -> Tensor:
        from deepspeed import utils

        if kind == "weights":
            return utils.safe_get_full_fp32_param(parameter)
        return utils.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: Any, kind: str, value: Tensor) -> None:
        value, moment = value.float(), None if kind == "weights" else kind
        if self.stage < 3:
            parameter.set_full_hp_param(value, moment)
            return
        # DeepSpeed's own setter for whole tensors fails on one that the ranks do not divide.
        size = parameter.ds_tensor.ds_numel
        index = torch.distributed.get_rank(parameter.ds_process_group)
        mine = value.flatten()[index * size : (index + 1) * size]
        self.sharder.set_local_hp_param(F.pad(mine, (0, size - len(mine))), parameter, moment)
