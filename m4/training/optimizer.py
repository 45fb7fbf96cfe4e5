"""AdamW with a learning rate for each part of the model, and the schedule."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import nn

from m4.distributed import zero
from m4.training.config.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def make_optimizer(model: nn.Module, part_of: Callable[[str], str], settings: TrainSettings) -> torch.optim.AdamW:
    """`part_of` says, from a parameter's name, whose learning rate it has."""
    groups = defaultdict(list)
    for name, parameter in trainable(model).items():
        part = part_of(name)
        rates = [getattr(settings, f"{part}_lr"), settings.language_lr if part == "lm_head" else None, settings.lr]
        decay = settings.weight_decay if len(zero.full_shape(parameter)) > 1 else 0.0
        groups[next(rate for rate in rates if rate is not None), decay].append(parameter)
    return torch.optim.AdamW(
        [{"params": group, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()],
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_eps,
        fused=True,
    )


def create_moments(optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> None:
    """AdamW makes its state in its first step; a checkpoint needs it before."""
    for parameter in parameters:
        step = torch.zeros((), device=parameter.device)
        optimizer.state[parameter] = {"step": step} | {moment: torch.zeros_like(parameter) for moment in MOMENTS}


def set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(updates)


def set_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
