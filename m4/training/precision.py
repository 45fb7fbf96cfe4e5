"""The dtype that a run computes in, and keeping its rounding out of the weights that the run starts from."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from m4.models.loading import shards

# Gives those of the named weights that came from files, as they are there.
Originals = Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]


def dtype_for(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def unrounded(weights: Mapping[str, Tensor], originals: Originals) -> Iterator[tuple[str, Tensor]]:
    """Each of these weights that was rounded to bf16 when it was loaded, as it was before. Every rank calls this."""
    for name, original in originals(weights.keys()):
        if original.is_floating_point() and original.dtype != torch.bfloat16:
            yield name, _with_original_rows(shards.read(weights[name]).bfloat16(), original)


def _with_original_rows(loaded: Tensor, original: Tensor) -> Tensor:
    """A vocabulary may have gained or lost rows since, so each row is taken only if it rounds to what is there."""
    if loaded.shape == original.shape and torch.equal(original.to(loaded.dtype), loaded):
        return original
    result = loaded.float()
    if loaded.ndim and loaded.shape[1:] == original.shape[1:]:
        count = min(len(loaded), len(original))
        same = (original[:count].to(loaded.dtype) == loaded[:count]).reshape(count, -1).all(1)
        result[:count][same] = original[:count][same].float()
    return result
