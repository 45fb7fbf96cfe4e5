"""Packing for a model that knows nothing of it.

The model is given a padded row for each document, and works out their embeddings, positions and any masks in its own
way. Where it hands those to its language model, the padding is taken out and the rows are laid end to end.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from m4.models.attention.masks import Boundaries, VarlenMask
from m4.models.language.attention import kept_apart
from m4.models.language.loss import IGNORE_INDEX


@dataclass
class Rows:
    """Of a batch that is padded on the right. Tokens are numbered through all rows."""

    documents: Boundaries
    real: Tensor
    # The token before each learned one, among the tokens that the language model runs on.
    predicting: Tensor
    are_packed: bool

    @classmethod
    def of(cls, attention_mask: Tensor, labels: Tensor, *, are_packed: bool) -> "Rows":
        real, learned = (flags.flatten().nonzero()[:, 0] for flags in (attention_mask, labels != IGNORE_INDEX))
        places = torch.searchsorted(real, learned) if are_packed else learned
        return cls(Boundaries.of(attention_mask.sum(1).tolist()), real, places - 1, are_packed)


@contextmanager
def packed(language_model: Any, rows: Rows) -> Iterator[None]:
    """Inside, its output is one row, with no padding."""
    with ExitStack() as stack:
        hook = partial(_end_to_end, rows, stack)
        stack.enter_context(language_model.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _end_to_end(rows: Rows, stack: ExitStack, language_model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    count, length = shape = inputs["inputs_embeds"].shape[:2]

    def joined(value: Tensor, dim: int = 0) -> Tensor:
        return value.flatten(dim, dim + 1).index_select(dim, rows.real).unsqueeze(dim)

    positions, masks = inputs.pop("position_ids", None), inputs.pop("attention_mask", None)
    positions = torch.arange(length, device=rows.real.device) if positions is None else positions
    inputs.pop("cache_position", None)
    inputs = {
        name: joined(value) if isinstance(value, Tensor) and value.shape[:2] == shape else value
        for name, value in inputs.items()
    }
    # Multimodal rotary positions have a leading dimension for time, height and width.
    positions = positions.expand(*positions.shape[:-2], count, length)
    inputs["position_ids"] = joined(positions, positions.ndim - 2)
    # Only now: the model around it has made its own masks for the padded rows.
    real = torch.ones_like(rows.real, dtype=torch.bool)[None]
    keywords = stack.enter_context(kept_apart(language_model.config, rows.documents, real))
    if isinstance(masks, dict):
        keywords["attention_mask"] = {kind: _varlen_mask(mask, rows.documents) for kind, mask in masks.items()}
    return args, inputs | keywords


def _varlen_mask(mask: Tensor | None, documents: Boundaries) -> VarlenMask:
    """Each document's corner of a mask, in which an image's tokens may see each other."""
    if mask is None:
        return VarlenMask(documents, documents, causal=True)
    allowed = (mask if mask.dtype == torch.bool else mask == 0).expand(len(documents.lengths), -1, -1, -1)
    corners = [allowed[row : row + 1, :, :length, :length] for row, length in enumerate(documents.lengths)]
    return VarlenMask(documents, documents, masks=corners)
