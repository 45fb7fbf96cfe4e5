"""AdamW with a learning rate for each part of the model, and the schedule."""

import math
from collections import defaultdict

import torch
from torch import nn

from m4.distributed import zero
from m4.models.vloom import VLOOMForCausalLM
from m4.training.config.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def part_of(model: VLOOMForCausalLM, name: str, parameter: nn.Parameter) -> str:
    if name.startswith("vision_model."):
        return "vision"
    if not name.startswith("language_model."):
        return "connector"
    if ".additional_" in name:
        return "added_tokens"
    in_head = any(parameter is own for own in model.get_output_embeddings().parameters())
    return "lm_head" if in_head and parameter is not model.get_input_embeddings().weight else "language"


def make_optimizer(model: VLOOMForCausalLM, settings: TrainSettings) -> torch.optim.AdamW:
    groups = defaultdict(list)
    for name, parameter in trainable(model).items():
        part = part_of(model, name, parameter)
        rates = [getattr(settings, f"{part}_lr"), settings.language_lr if part == "lm_head" else None, settings.lr]
        decay = settings.weight_decay if len(zero.full_shape(parameter)) > 1 else 0.0
        groups[next(rate for rate in rates if rate is not None), decay].append(parameter)
    return torch.optim.AdamW(
        [{"params": group, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()],
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_eps,
        fused=True,
    )


def create_moments(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor], updates: int) -> None:
    """AdamW makes its state in its first step; a checkpoint needs it before."""
    for parameter in parameters:
        step = torch.tensor(float(updates), device=parameter.device)
        optimizer.state[parameter] = {"step": step} | {moment: torch.zeros_like(parameter) for moment in MOMENTS}


def lr_factor(settings: TrainSettings, step: int) -> float:
    """The share of the peak rate at a step, counted from 1."""
    warmup = min(2000, settings.steps // 20) if settings.warmup_steps is None else settings.warmup_steps
    if step <= warmup:
        return step / warmup
    progress = (step - warmup - 1) / max(1, settings.steps - warmup - 1)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[settings.schedule]
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
