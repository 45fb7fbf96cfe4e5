"""Where the documents, the labels and the images of a batch lie, worked out on the host.

The collator does that ahead of time, so that the model never has to wait for an answer from the device.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from m4.models.attention.masks import Boundaries
from m4.models.fusion.base import Fusion
from m4.models.language.decoupled import check_token_ids
from m4.models.language.loss import IGNORE_INDEX


@dataclass
class Layout:
    # Which tokens see or hold which image, in the fusion's own form.
    places: Any
    image_tokens: int = 0
    position_ids: Tensor | None = None
    # False for padding.
    real: Tensor | None = None
    # With the rows end to end, and each stretch of padding as a document. None where only a mask can say it.
    documents: Boundaries | None = None
    # Whether some row holds more than one document.
    packed: bool = False
    # The tokens whose labels count, numbered through all rows.
    learned: Tensor | None = None
    # The token from which each of them is predicted.
    predicting: Tensor | None = None


def lay_out(
    fusion: Fusion,
    input_ids: Tensor,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    cache: Cache | None = None,
    image_index: Tensor | None = None,
    *,
    trees: bool = False,
) -> Layout:
    """The result is on the host, wherever the inputs are. Token ids and labels are checked on the way.

    With `trees`, positions that go back to n, and not to 0, begin a sample that follows its document's first n tokens.
    """
    config, ids = fusion.config, input_ids.cpu()
    check_token_ids(ids, config.text_config.vocab_size)
    length, real = ids.shape[1], torch.ones_like(ids, dtype=torch.bool)
    positions = None if position_ids is None else position_ids.cpu()
    has_flat_mask = isinstance(attention_mask, Tensor) and attention_mask.ndim == 2
    if has_flat_mask:
        mask = attention_mask.cpu().bool()
        real = mask[:, -length:]
        if positions is None:
            positions = positions_from_mask(mask)[:, -length:]
    starts = document_starts(positions, real)
    forks = starts & real & (positions > 0) if trees and positions is not None else torch.zeros_like(real)
    edges = torch.where(real, starts, F.pad(real[:, :-1], (1, 0), value=True)).flatten().nonzero()[:, 0]
    lengths, starts = edges.diff(append=edges.new_tensor([ids.numel()])).tolist(), starts & ~forks
    if image_index is None:
        image_index = fusion.index(ids, real, starts, cache)
    documents, before = Boundaries.of(lengths), torch.arange(ids.numel(), device="cpu") - 1
    if positions is not None and forks.any():
        documents = Boundaries.of_trees(lengths, (positions * forks).flatten()[edges].tolist())
        _follow_the_forks(fusion, documents, ids.flatten(), image_index.view(-1), before)
    layout = Layout(
        fusion.places(image_index.cpu()), int(((ids == config.image_token_id) & real).sum()), positions, real
    )

    if positions is not None and is_packed(positions, real):
        # Where transformers itself keeps documents apart, each pad then becomes one.
        layout.packed, layout.position_ids = True, positions * real
    one_to_a_row = (has_flat_mask or attention_mask is None) and bool(((starts & real).sum(1) <= 1).all())
    if layout.packed or (one_to_a_row and cache is None):
        layout.documents = documents
    if labels is not None:
        labels = labels.cpu()
        layout.learned = ((labels != IGNORE_INDEX) & real & ~starts).flatten().nonzero()[:, 0]
        layout.predicting = before[layout.learned]
        check_token_ids(labels.flatten()[layout.learned], config.num_tokens, "Label")
    return layout


def _follow_the_forks(fusion: Fusion, documents: Boundaries, ids: Tensor, index: Tensor, before: Tensor) -> None:
    """Mend `index` and `before`, in which a sample still follows its sibling and not the beginning that they share."""
    assert documents.seen and documents.seen_tokens is not None
    for length, tokens in zip(documents.lengths, documents.seen_tokens.split(documents.seen.lengths), strict=True):
        if shared := len(tokens) - length:
            columns = torch.arange(shared, len(tokens), device="cpu")
            index[tokens[shared:]] = fusion.continued(index[tokens[:shared]][None], ids[tokens][None], columns)[0]
            before[tokens[shared]] = tokens[shared - 1]


def positions_from_mask(attention_mask: Tensor) -> Tensor:
    return (attention_mask.long().cumsum(-1) - 1).masked_fill(attention_mask == 0, 0)


def document_starts(position_ids: Tensor | None, real: Tensor) -> Tensor:
    """Tokens that do not continue the one before: a row's first, the first after padding, a position's restart."""
    starts = F.pad(~real[:, :-1], (1, 0), value=True)
    if position_ids is not None:
        starts[:, 1:] |= position_ids.diff() != 1
    return starts


def is_packed(position_ids: Tensor, real: Tensor) -> bool:
    highest_before = position_ids.expand_as(real).masked_fill(~real, -1).cummax(-1).values[:, :-1]
    return bool((real[:, 1:] & (position_ids[:, 1:] <= highest_before)).any())
