"""DeepSpeed's ZeRO stages 1 to 3."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from m4.compat.deepspeed import link_optimizer_state, skip_shared_memory_op
from m4.distributed import ranks, zero
from m4.errors import extra
from m4.models.vloom import VLOOMForCausalLM
from m4.training.config.settings import TrainSettings
from m4.training.engines import STATE_KINDS, guarded
from m4.training.engines.zero_config import buffer_sizes
from m4.training.optimizer import create_moments, make_optimizer, trainable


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
    def __init__(self, model: VLOOMForCausalLM, settings: TrainSettings, config: dict[str, Any]) -> None:
        import deepspeed

        self.parameters, self.stage = trainable(model), settings.zero_stage
        self.accumulation = config["gradient_accumulation_steps"]
        sizes = buffer_sizes(zero.full_size(model.parameters()), zero.full_size(self.parameters.values()))
        config = deepcopy(config)
        config["zero_optimization"] = sizes | config["zero_optimization"]
        self.optimizer = make_optimizer(model, settings)
        self.engine, self.sharder, _, _ = deepspeed.initialize(
            model=model, optimizer=self.optimizer, config=config, dist_init_required=False
        )
        self._create_moments(updates=0)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def forward(self, **inputs: Any) -> Any:
        with torch.no_grad():
            return self.engine(**inputs)

    def accumulate(self, inputs: dict[str, Any], last: bool) -> Any:
        output = self.engine(**inputs)
        # DeepSpeed averages over ranks and micro-batches.
        self.engine.backward(guarded(output.loss) * ranks.world_size() * self.accumulation)
        if not last:
            self.engine.step()
        return output

    def update(self, lr_factor: float) -> float | None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else None

    def read(self, parameter: nn.Parameter, kind: str) -> Tensor:
        from deepspeed import utils

        if kind == "weights":
            return utils.safe_get_full_fp32_param(parameter)
        return utils.safe_get_full_optimizer_state(parameter, kind)

    def restore(self, read: Callable[[str, str], Tensor], updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)
        for name, parameter in self.parameters.items():
            for kind in STATE_KINDS:
                self._write(parameter, read(name, kind), None if kind == "weights" else kind)

    def _write(self, parameter: Any, value: Tensor, moment: str | None) -> None:
        if self.stage < 3:
            parameter.set_full_hp_param(value, moment)
            return
        # DeepSpeed's own setter for whole tensors fails on one that the ranks do not divide.
        size = parameter.ds_tensor.ds_numel
        index = torch.distributed.get_rank(parameter.ds_process_group)
        mine = value.flatten()[index * size : (index + 1) * size]
        self.sharder.set_local_hp_param(F.pad(mine, (0, size - len(mine))), parameter, moment)

    def _create_moments(self, updates: int) -> None:
        if self.stage == 3:
            create_moments(self.optimizer, self.sharder.fp32_partitioned_groups_flat, updates)
        else:
            create_moments(self.optimizer, [group["params"][0] for group in self.optimizer.param_groups], updates)
            link_optimizer_state(self.sharder)
