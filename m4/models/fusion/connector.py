"""From the encoder's tokens to those that the language model meets: pixel shuffle, resampler, projector."""

from torch import Tensor, nn

from m4.models.config import VLOOMConfig
from m4.models.fusion.perceiver import PerceiverResampler


def pixel_shuffle(tokens: Tensor, grid: int, factor: int) -> Tensor:
    """Join each square of patches, `factor` a side, into one token. Class and register tokens are dropped."""
    side = grid // factor
    patches = tokens[:, -grid * grid :].reshape(len(tokens), side, factor, side, factor, -1)
    return patches.transpose(2, 3).reshape(len(tokens), side * side, -1)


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
        self.out_features = embedding_dim if config.fusion == "inline" else width

    def forward(self, tokens: Tensor) -> Tensor:
        if self.factor > 1:
            tokens = pixel_shuffle(tokens, self.grid, self.factor)
        return self.projector(self.resampler(tokens))
