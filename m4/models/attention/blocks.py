"""The back end for a CPU, and wherever the kernel cannot run: a few short sequences at a time, under a small mask."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from m4.models.attention.masks import Boundaries, VarlenMask

logger = logging.getLogger(__name__)

# Short sequences share a block up to this size: many small calls cost more than the attention that they save.
BLOCK_TOKENS = {"cpu": 128, "cuda": 1024}
# From queries, keys and values (rows, heads, tokens, dim) and a boolean mask to (rows, tokens, heads, dim).
# Without a mask it is plain attention, causal if the `VarlenMask` is.
BlockAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass
class Block:
    sequences: int = 0
    queries: int = 0
    keys: int = 0
    # Sequences of one size run as the rows of a batch instead.
    rows: int = 1
    mask: Tensor | None = None


def by_blocks(
    attend: BlockAttention, query: Tensor, key: Tensor, value: Tensor, varlen_mask: VarlenMask, obstacle: str
) -> Tensor:
    """All are (tokens, heads, dim). `obstacle` is why the kernel is not used, which is said once on a GPU."""
    if query.is_cuda and obstacle:
        _say_once(obstacle)
    if query.device not in varlen_mask.plans:
        varlen_mask.plans[query.device] = _plan(varlen_mask, query.device)
    blocks: list[Block] = varlen_mask.plans[query.device]
    # A split, unlike slices, has a cheap backward.
    queries = query.split([block.queries for block in blocks])
    keys, values = (states.split([block.keys for block in blocks]) for states in (key, value))
    attended = []
    for block, *parts in zip(blocks, queries, keys, values, strict=True):
        asking, matching, giving = (part.unflatten(0, (block.rows, -1)).transpose(1, 2) for part in parts)
        attended.append(attend(asking, matching, giving, block.mask).flatten(0, 1))
    return torch.cat(attended) if len(attended) > 1 else attended[0].contiguous()


@cache
def _say_once(obstacle: str) -> None:
    logger.warning("Attention runs in masked blocks, which is slower than the variable-length kernel: %s.", obstacle)


def _plan(varlen_mask: VarlenMask, device: torch.device) -> list[Block]:
    sizes = list(zip(varlen_mask.queries.lengths, varlen_mask.keys.lengths, strict=True))
    if varlen_mask.masks:
        return [Block(1, *size, mask=mask) for size, mask in zip(sizes, varlen_mask.masks, strict=True)]
    if len(set(sizes)) == 1:
        count, (queries, keys) = len(sizes), sizes[0]
        mask = _nearby(queries, keys, varlen_mask, device) if _needs_a_mask(queries, keys, varlen_mask) else None
        return [Block(count, count * queries, count * keys, rows=count, mask=mask)]

    limit, blocks = BLOCK_TOKENS.get(device.type, BLOCK_TOKENS["cuda"]), [Block()]
    for queries, keys in sizes:
        if blocks[-1].sequences and max(blocks[-1].queries + queries, blocks[-1].keys + keys) > limit:
            blocks.append(Block())
        blocks[-1].sequences += 1
        blocks[-1].queries += queries
        blocks[-1].keys += keys
    asking = _places(varlen_mask.queries, device).split([block.queries for block in blocks], dim=1)
    giving = _places(varlen_mask.keys, device).split([block.keys for block in blocks], dim=1)
    for block, queries_at, keys_at in zip(blocks, asking, giving, strict=True):
        if block.sequences > 1 or _needs_a_mask(block.queries, block.keys, varlen_mask):
            other, back = keys_at[:, None] - queries_at[..., None]
            near = (back >= 0) & (back < (varlen_mask.window or block.keys)) if varlen_mask.causal else True
            block.mask = ((other == 0) & near)[None, None]
    return blocks


def _needs_a_mask(queries: int, keys: int, varlen_mask: VarlenMask) -> bool:
    return varlen_mask.causal and (queries != keys or keys > (varlen_mask.window or keys))


def _places(boundaries: Boundaries, device: torch.device) -> Tensor:
    """For each token, a number that only its sequence has, and how far it is from that sequence's end."""
    tokens, offsets = (
        torch.arange(sum(boundaries.lengths), dtype=torch.int32, device=device),
        boundaries.offsets.to(device),
    )
    owners = torch.searchsorted(offsets, tokens, right=True, out_int32=True)
    return torch.stack([owners, offsets.index_select(0, owners) - tokens])


def _nearby(queries: int, keys: int, varlen_mask: VarlenMask, device: torch.device) -> Tensor:
    earlier = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return earlier.triu(keys - queries + 1 - varlen_mask.window) if varlen_mask.window else earlier
