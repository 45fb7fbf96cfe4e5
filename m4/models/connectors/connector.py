"""From the encoder's tokens to those that the language model meets: pixel shuffle, resampler, projector."""

import torch
from torch import Tensor, nn

from m4.models.config import VLOOMConfig
from m4.models.connectors.perceiver import PerceiverResampler


def pixel_shuffle(tokens: Tensor, grid: tuple[int, int], factor: int) -> Tensor:
    """Join each square of patches, `factor` a side, into one token. Class and register tokens are dropped."""
    rows, columns = grid[0] // factor, grid[1] // factor
    patches = tokens[:, -grid[0] * grid[1] :].reshape(len(tokens), rows, factor, columns, factor, -1)
    return patches.transpose(2, 3).reshape(len(tokens), rows * columns, -1)


def place_code(first: Tensor, second: Tensor, width: int) -> Tensor:
    """Sinusoids of two coordinates, to add to vectors that attention would otherwise see in no order."""
    rates = torch.logspace(0, -3, -(-width // 4), device=first.device) * (torch.pi / 2)
    angles = torch.stack([first, second], dim=-1)[..., None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class Connector(nn.Module):
    def __init__(self, config: VLOOMConfig, embedding_dim: int) -> None:
        super().__init__()
        assert config.vision_width and config.vision_grid
        self.grid, self.factor = config.vision_grid, config.pixel_shuffle_factor
        width = config.vision_width * self.factor**2
        self.resampler: nn.Module = nn.Identity()
        if config.use_resampler:
            self.resampler = PerceiverResampler(
                width,
                config.resampler_n_latents,
                config.resampler_depth,
                config.resampler_n_heads,
                config.resampler_head_dim,
                config.resampler_qk_layer_norms,
            )
        self.projector: nn.Module = nn.Identity()
        if config.fusion == "inline" and config.projector_type == "linear":
            self.projector = nn.Linear(width, embedding_dim, bias=False)
        elif config.fusion == "inline":
            layers = nn.Linear(width, embedding_dim), nn.GELU(), nn.Linear(embedding_dim, embedding_dim)
            self.projector = nn.Sequential(*layers)
        self.has_rows_in_the_text = config.fusion == "inline" and not config.use_resampler
        self.out_features = embedding_dim if config.fusion == "inline" else width

    def forward(self, tokens: Tensor, grid: tuple[int, int] | None = None) -> Tensor:
        """`grid` has the rows and columns of images at their own shape."""
        if self.factor > 1:
            tokens = pixel_shuffle(tokens, grid or (self.grid, self.grid), self.factor)
        if grid and not self.has_rows_in_the_text:
            places, columns = torch.arange(tokens.shape[1], device=tokens.device), grid[1] // self.factor
            tokens = tokens + place_code(places // columns, places % columns, tokens.shape[2]).to(tokens.dtype)
        return self.projector(self.resampler(tokens))
