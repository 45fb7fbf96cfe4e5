"""Which keys each query sees, when sequences are laid end to end."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from m4.distributed.devices import send


@dataclass(frozen=True, eq=False)
class Boundaries:
    """Known both on the host and on the device, so that neither has to ask the other."""

    lengths: tuple[int, ...]
    # Where each sequence starts, and where the last one ends: flash attention's cu_seqlens.
    offsets: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: Iterable[int]) -> "Boundaries":
        known = tuple(lengths)
        return cls(known, torch.tensor([0, *accumulate(known)], dtype=torch.int32, device="cpu"), max(known))

    def in_chunks(self, size: int) -> "Boundaries":
        chunks = (min(size, length - start) for length in self.lengths for start in range(0, length, size))
        return send(Boundaries.of(chunks), self.offsets.device)


@dataclass(eq=False)
class Reach:
    """The queries of sequence n see the keys of sequence n."""

    queries: Boundaries
    keys: Boundaries
    causal: bool = False
    # How many of the latest keys a causal query sees, its own included.
    window: int | None = None
    # What `by_blocks` worked out for the first layer, kept for the others.
    plans: dict[torch.device, Any] = field(default_factory=dict)
