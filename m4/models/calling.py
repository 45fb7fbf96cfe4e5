"""Calling a user's architecture: it gets what its `forward` takes, and may answer in any usual form."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m4.errors import UsageError
from m4.models.language.loss import IGNORE_INDEX, LossKeywords

# These go to a forward that has **kwargs. Any other keyword goes only to one that names it.
_USUAL = ("input_ids", "attention_mask", "position_ids", "pixel_values", "labels")
# And these, if the class says that its **kwargs reach a loss, as transformers' classes do.
_FOR_THE_LOSS = tuple(field.name for field in fields(LossKeywords))
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass
class Scored:
    loss: Tensor
    token_losses: Tensor
    # If it gives them for every token.
    logits: Tensor | None
    # The other single numbers in the model's output.
    scalars: dict[str, Tensor]


def takes(model: nn.Module, name: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    passed_on = _USUAL + _FOR_THE_LOSS if getattr(model, "accepts_loss_kwargs", False) else _USUAL
    return name in parameters or (name in passed_on and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))


def inherit_keywords(forward: Any, inherited: Any) -> None:
    """Show that a `forward` with **kwargs takes its parent's keywords: transformers passes only those that it sees."""
    signature = inspect.signature(forward)
    *own, last = signature.parameters.values()
    if last.kind is last.VAR_KEYWORD:
        more = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in list(inspect.signature(inherited).parameters.values())[1:]
            if parameter.name not in signature.parameters and parameter.kind not in _VARIADIC
        ]
        forward.__signature__ = signature.replace(parameters=[*own, *more, last])


def call(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model's output as a dict."""
    ids = inputs["input_ids"]
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    inputs = {"position_ids": positions, "pixel_values": None, "use_cache": False} | inputs
    if inputs["pixel_values"] is not None:
        inputs["pixel_values"] = inputs["pixel_values"].to(model.config.dtype)
    for name, what in (("image_grids", "image_fit: native"), ("frame_times", "a video under cross-attention")):
        if name in inputs and not takes(model, name):
            raise UsageError(
                f"model.architecture: the forward of {type(model).__name__} has no argument {name}, which {what} needs."
            )
    # In a hook, because engines rebuild an output and would lose what was added to it.
    with model.register_forward_hook(lambda _, __, output: _as_dict(output, "labels" in inputs), prepend=True):
        return model(**{name: value for name, value in inputs.items() if takes(model, name)})


def score(model: nn.Module, inputs: dict[str, Any]) -> Scored:
    output, labels = call(model, inputs), inputs["labels"]
    loss, logits, token_losses = (output.pop(name, None) for name in ("loss", "logits", "token_losses"))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError(f"model.architecture: given labels, {type(model).__name__} must return one number as `loss`.")
    logits = logits if isinstance(logits, Tensor) and logits.shape[:2] == labels.shape else None
    if token_losses is None and logits is not None:
        rows = zip(logits.detach()[:, :-1], labels[:, 1:], strict=True)
        token_losses = F.pad(torch.stack([F.cross_entropy(a.float(), b, reduction="none") for a, b in rows]), (1, 0))
    elif token_losses is None:
        token_losses = loss.detach().float() * (labels != IGNORE_INDEX)
    reported = output | dict(output.get("metrics") or {})
    scalars = {
        name: torch.as_tensor(value).detach().reshape(())
        for name, value in reported.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim)
    }
    return Scored(loss.reshape(()), token_losses.detach(), logits, scalars)


def _as_dict(output: Any, has_labels: bool) -> dict[str, Any]:
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, Tensor | tuple):
        names = ("loss", "logits") if has_labels else ("logits",)
        return dict(zip(names, output if isinstance(output, tuple) else [output], strict=False))
    named = dict(getattr(output, "__dict__", {})) | (dict(output) if isinstance(output, Mapping) else {})
    return {name: value for name, value in named.items() if isinstance(value, Tensor | Real | dict)}
