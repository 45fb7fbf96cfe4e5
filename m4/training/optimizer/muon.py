"""torch's Muon for the hidden matrices, and AdamW for everything else."""

from typing import Any

import torch
from torch.optim import Optimizer


class MuonAndAdamW(Optimizer):
    """The two share its groups and its state."""

    def __init__(self, groups: list[dict[str, Any]], adamw: dict[str, Any], **muon: Any) -> None:
        matrices = [group for group in groups if group["kind"] == "matrix"]
        others = [group for group in groups if group["kind"] != "matrix"]
        # Scaled like this, Muon's steps are as large as AdamW's, and one learning rate suits both.
        muon.setdefault("adjust_lr_fn", "match_rms_adamw")
        self._parts: list[Optimizer] = [torch.optim.Muon(matrices, **muon)] if matrices else []
        self._parts += [torch.optim.AdamW(others, **adamw, fused=True)] if others else []
        super().__init__(groups, {})
        for part in self._parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self._parts:
            part.step()
