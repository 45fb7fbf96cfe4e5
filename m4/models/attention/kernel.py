"""The back end for a GPU: torch's variable-length flash attention, used only once it has passed a check there."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from m4.compat.torch import flash_varlen
from m4.devices import send
from m4.errors import first_line
from m4.models.attention.masks import Boundaries, VarlenMask

# Of bf16 results, relative to the reference's norm. Rounding gives about 0.004, and one wrong key over 0.1.
TOLERANCE = 0.02
# For each GPU that was checked, what is wrong with the kernel there, if anything.
FAULTS: dict[int, str | None] = {}
# A window that hides nothing. With none at all, torch would choose cuDNN, which builds a plan for each new shape.
_FAR = 2**30


def attend(query: Tensor, key: Tensor, value: Tensor, varlen_mask: VarlenMask, scale: float | None = None) -> Tensor:
    window = (-1 if varlen_mask.window is None else varlen_mask.window - 1, 0) if varlen_mask.causal else (_FAR, _FAR)
    offsets = varlen_mask.queries.offsets.to(query.device), varlen_mask.keys.offsets.to(query.device)
    # Compiled code takes the output to have the strides of a contiguous query.
    states = query.contiguous(), key.contiguous(), value.contiguous()
    return flash_varlen(states, offsets, (varlen_mask.queries.longest, varlen_mask.keys.longest), scale, window)


def obstacle(query: Tensor, value: Tensor) -> str | None:
    """Why the kernel cannot take these. It is empty where that is nothing to speak of."""
    if not query.is_cuda or query.device.index not in FAULTS:
        return ""
    if query.dtype not in (torch.bfloat16, torch.float16):
        # The start-up probes run in fp32, whatever a run's precision is.
        return "the kernel takes only bf16 and fp16" if torch.is_grad_enabled() else ""
    if query.shape[-1] != value.shape[-1] or query.shape[-1] % 8 or query.shape[-1] > 256:
        return "the kernel takes only heads of one width, a multiple of 8 up to 256"
    return FAULTS[query.device.index]


def check(device: torch.device) -> None:
    """Compare the kernel with the reference, once for each GPU."""
    if device.type != "cuda" or device.index in FAULTS:
        return
    try:
        error = largest_error(attend, device, torch.bfloat16)
        FAULTS[device.index] = None if error < TOLERANCE else f"the kernel's results are off by {error:.0%} on this GPU"
    except (RuntimeError, NotImplementedError) as failure:
        FAULTS[device.index] = f"the kernel fails on this GPU ({first_line(failure)})"


def largest_error(back_end: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> float:
    """Over outputs and gradients, for documents, images and shared beginnings, with windows and grouped heads."""
    documents, images = Boundaries.of([1, 150, 7, 33]), Boundaries.of([4] * 4)
    masks: tuple[VarlenMask, ...] = (
        VarlenMask(documents, documents, True),
        VarlenMask(documents, documents, True, 5),
        VarlenMask(documents, images),
    )
    branches = Boundaries.of([1, 170, 27, 33])
    masks += VarlenMask(documents, branches, True), VarlenMask(documents, branches, True, 9)
    errors, chance = [], torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        for varlen_mask in masks:
            queries, keys = (sum(documents.lengths), 4, 32), (sum(varlen_mask.keys.lengths), 2, 32)
            states = [
                torch.randn(shape, generator=chance, device="cpu").to(dtype) for shape in (queries, keys, keys, queries)
            ]
            expected = _with_gradients(
                partial(reference, varlen_mask=varlen_mask, scale=0.2), [part.float() for part in states]
            )
            found = _with_gradients(
                partial(back_end, varlen_mask=send(varlen_mask, device), scale=0.2),
                [part.to(device) for part in states],
            )
            errors += [(ours.cpu() - right).norm() / right.norm() for ours, right in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def reference(query: Tensor, key: Tensor, value: Tensor, varlen_mask: VarlenMask, scale: float) -> Tensor:
    """The textbook formula, a sequence at a time, on the CPU."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    parts = (
        query.split(varlen_mask.queries.lengths),
        key.split(varlen_mask.keys.lengths),
        value.split(varlen_mask.keys.lengths),
    )
    attended = []
    for asking, matching, giving in zip(*parts, strict=True):
        scores = torch.einsum("qhd,khd->hqk", asking, matching) * scale
        if varlen_mask.causal:
            back = (places := torch.arange(len(matching), device="cpu"))[-len(asking) :, None] - places
            scores = scores.masked_fill((back < 0) | (back >= (varlen_mask.window or len(matching))), -torch.inf)
        attended.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), giving))
    return torch.cat(attended)


def _with_gradients(function: Callable[..., Tensor], states: list[Tensor]) -> list[Tensor]:
    *inputs, upstream = (part.detach().requires_grad_() for part in states)
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]
