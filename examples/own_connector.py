"""A connector of your own: average the patches down to a small grid, and project what is left.

vloom train configs/starter.yaml model.connector=examples/own_connector.py:Pooled model.connector_params.side=3
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Pooled(nn.Module):
    def __init__(self, in_features: int, out_features: int, side: int = 2) -> None:
        super().__init__()
        self.side = side
        self.places = nn.Parameter(0.02 * torch.randn(side * side, in_features))
        self.project = nn.Sequential(
            nn.Linear(in_features, out_features), nn.GELU(), nn.Linear(out_features, out_features)
        )

    def forward(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        """(images, patches, in_features) to (images, side * side, out_features)."""
        pooled = F.adaptive_avg_pool2d(patches.mT.unflatten(-1, grid), self.side)
        return self.project(pooled.flatten(2).mT + self.places)
