"""The perceiver resampler of Flamingo and IDEFICS: any number of image tokens in, a few latents out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PerceiverLayer(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int, qk_norms: bool) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.context_norm = nn.LayerNorm(width)
        self.latents_norm = nn.LayerNorm(width)
        self.q_proj = nn.Linear(width, heads * head_dim, bias=False)
        self.k_proj = nn.Linear(width, heads * head_dim, bias=False)
        self.v_proj = nn.Linear(width, heads * head_dim, bias=False)
        self.q_norm = nn.LayerNorm(head_dim) if qk_norms else nn.Identity()
        self.k_norm = nn.LayerNorm(head_dim) if qk_norms else nn.Identity()
        self.o_proj = nn.Linear(heads * head_dim, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up_proj = nn.Linear(width, 4 * width, bias=False)
        self.down_proj = nn.Linear(4 * width, width, bias=False)

    def forward(self, latents: Tensor, context: Tensor) -> Tensor:
        asking = self.latents_norm(latents)
        # The latents attend to themselves as well as to the image.
        both = torch.cat([self.context_norm(context), asking], dim=1)
        attended = F.scaled_dot_product_attention(
            self.q_norm(self._heads(self.q_proj(asking))),
            self.k_norm(self._heads(self.k_proj(both))),
            self._heads(self.v_proj(both)),
        )
        latents = latents + self.o_proj(attended.transpose(1, 2).flatten(2))
        return latents + self.down_proj(F.relu(self.up_proj(self.mlp_norm(latents))))

    def _heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class PerceiverResampler(nn.Module):
    def __init__(self, width: int, n_latents: int, depth: int, heads: int, head_dim: int, qk_norms: bool) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(n_latents, width))
        self.layers = nn.ModuleList(PerceiverLayer(width, heads, head_dim, qk_norms) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Small, so that what the latents read from an image is not drowned by what they start as.
        nn.init.normal_(self.latents, std=0.02)

    def forward(self, context: Tensor) -> Tensor:
        """(images, tokens, width) to (images, n_latents, width)."""
        # A copy, not a view: ZeRO-3 frees the parameter when this call ends.
        latents = self.latents.repeat(len(context), 1, 1)
        context = context.to(latents.dtype)
        for layer in self.layers:
            latents = layer(latents, context)
        return self.norm(latents)
