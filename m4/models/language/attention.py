"""Attention over a packed row, a document at a time, through transformers' attention interface.

The model's own mask function and attention function still decide, so sliding windows and soft caps are kept.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

# What each of transformers' implementations is called when it runs by document.
BY_DOCUMENT = {"sdpa": "vloom_sdpa", "eager": "vloom_eager"}
# Short documents share a block up to this size: many small calls cost more than the attention that they save.
BLOCK_TOKENS = {"cpu": 128, "cuda": 2048}


@dataclass
class Blocks:
    """Stands in for the mask of packed rows, which is never made whole."""

    make_mask: Callable[..., Tensor]
    arguments: dict[str, Any]

    @cached_property
    def lengths(self) -> list[int]:
        """Of the blocks, with the rows laid end to end."""
        rows, length, device = (self.arguments[name] for name in ("batch_size", "q_length", "device"))
        columns, row = torch.arange(1, length, device=device), torch.arange(rows, device=device)[:, None]
        sees_previous = self.arguments["mask_function"](row, 0, columns, columns - 1).expand(rows, -1)
        limit, lengths = BLOCK_TOKENS.get(torch.device(device).type, BLOCK_TOKENS["cuda"]), []
        for continues in sees_previous.cpu():
            blocks = [0]
            for start, end in pairwise([0, *((~continues).nonzero()[:, 0] + 1).tolist(), length]):
                if blocks[-1] and blocks[-1] + end - start > limit:
                    blocks.append(0)
                blocks[-1] += end - start
            lengths += blocks
        return lengths

    @cached_property
    def masks(self) -> list[Tensor | None]:
        """One for each block; None where SDPA's own causal mask will do."""
        masks: list[Tensor | None] = []
        position, sees = 0, self.arguments["mask_function"]
        for length in self.lengths:
            row, start = divmod(position, self.arguments["q_length"])
            position += length
            ends = torch.tensor([row, start + length - 1, start], device=self.arguments["device"])
            if self.make_mask is sdpa_mask and sees(ends[0], 0, ends[1], ends[2]):
                masks.append(None)
                continue
            within = {"batch_size": 1, "q_length": length, "kv_length": length, "q_offset": start, "kv_offset": start}
            masks.append(self.make_mask(**self.arguments | within | {"mask_function": partial(_in_row, sees, row)}))
        return masks


def _in_row(sees: Callable[..., Tensor], row: int, batch: Tensor, *others: Tensor) -> Tensor:
    return sees(batch + row, *others)


def _mask(make_mask: Callable[..., Tensor], **arguments: Any) -> Tensor | Blocks | None:
    # transformers forbids skipping the mask, though there is no padding and no cache, when rows are packed.
    is_packed = (
        arguments.get("attention_mask") is None
        and arguments.get("allow_is_causal_skip") is False
        and not arguments.get("use_vmap")
        and arguments["q_length"] == arguments["kv_length"] > 1
    )
    return Blocks(make_mask, arguments) if is_packed else make_mask(**arguments)


def _attend(
    eager: bool, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    attend = sys.modules[type(module).__module__].eager_attention_forward if eager else sdpa_attention_forward
    if not isinstance(attention_mask, Blocks):
        return attend(module, query, key, value, attention_mask, **options)
    # (rows, heads, length, dim) to blocks of (1, heads, tokens, dim). A split, unlike slices, has a cheap backward.
    blocks = (
        states.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None].split(attention_mask.lengths, dim=2)
        for states in (query, key, value)
    )
    attended = [attend(module, *block, **options)[0] for block in zip(*blocks, attention_mask.masks, strict=True)]
    return torch.cat(attended, dim=1).view(len(query), query.shape[2], *attended[0].shape[2:]), None


for _stock, _make_mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(BY_DOCUMENT[_stock], partial(_attend, _stock == "eager"))
    AttentionMaskInterface.register(BY_DOCUMENT[_stock], partial(_mask, _make_mask))
