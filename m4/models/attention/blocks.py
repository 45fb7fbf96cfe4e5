"""The back end for a CPU, and wherever the kernel cannot run: a few short sequences at a time, under a small mask."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from m4.models.attention.reach import Boundaries, Reach

logger = logging.getLogger(__name__)

# Short sequences share a block up to this size: many small calls cost more than the attention that they save.
BLOCK_TOKENS = {"cpu": 128, "cuda": 1024}
# From queries, keys and values (rows, heads, tokens, dim) and a boolean mask to (rows, tokens, heads, dim).
# Without a mask it is plain attention, causal if the reach is.
BlockAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass
class Block:
    sequences: int = 0
    queries: int = 0
    keys: int = 0
    # Sequences of one size run as the rows of a batch instead.
    rows: int = 1
    mask: Tensor | None = None


def by_blocks(attend: BlockAttention, query: Tensor, key: Tensor, value: Tensor, reach: Reach, obstacle: str) -> Tensor:
    """All are (tokens, heads, dim). `obstacle` is why the kernel is not used, which is said once on a GPU."""
    if query.is_cuda and obstacle:
        _say_once(obstacle)
    if query.device not in reach.plans:
        reach.plans[query.device] = _plan(reach, query.device)
    blocks: list[Block] = reach.plans[query.device]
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


def _plan(reach: Reach, device: torch.device) -> list[Block]:
    sizes = list(zip(reach.queries.lengths, reach.keys.lengths, strict=True))
    if len(set(sizes)) == 1:
        count, (queries, keys) = len(sizes), sizes[0]
        mask = _nearby(queries, reach, device) if queries > (reach.window or queries) else None
        return [Block(count, count * queries, count * keys, rows=count, mask=mask)]

    limit, blocks = BLOCK_TOKENS.get(device.type, BLOCK_TOKENS["cuda"]), [Block()]
    for queries, keys in sizes:
        if blocks[-1].sequences and max(blocks[-1].queries + queries, blocks[-1].keys + keys) > limit:
            blocks.append(Block())
        blocks[-1].sequences += 1
        blocks[-1].queries += queries
        blocks[-1].keys += keys
    asking = _owners(reach.queries, device).split([block.queries for block in blocks])
    giving = _owners(reach.keys, device).split([block.keys for block in blocks])
    for block, query_owners, key_owners in zip(blocks, asking, giving, strict=True):
        if block.sequences > 1 or block.queries > (reach.window or block.queries):
            block.mask = (query_owners[:, None] == key_owners)[None, None]
            if reach.causal:
                block.mask &= _nearby(block.queries, reach, device)
    return blocks


def _owners(boundaries: Boundaries, device: torch.device) -> Tensor:
    """For each token, a number that only its sequence has."""
    tokens = torch.arange(sum(boundaries.lengths), dtype=torch.int32, device=device)
    return torch.searchsorted(boundaries.offsets.to(device), tokens, right=True)


def _nearby(length: int, reach: Reach, device: torch.device) -> Tensor:
    earlier = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril()
    return earlier.triu(1 - reach.window) if reach.window else earlier
