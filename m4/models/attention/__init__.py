"""Attention over sequences laid end to end, in one call, with no mask over the whole."""

import torch
import torch.nn.functional as F
from torch import Tensor

from m4.models.attention import kernel
from m4.models.attention.blocks import by_blocks
from m4.models.attention.masks import VarlenMask


def attend(query: Tensor, key: Tensor, value: Tensor, varlen_mask: VarlenMask, scale: float | None = None) -> Tensor:
    """All are (tokens, heads, dim). Keys and values may have fewer heads, each serving a group of the queries'."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    obstacle = "the model makes masks of its own" if varlen_mask.masks else kernel.obstacle(query, value)
    if obstacle is None:
        return kernel.attend(query, key, value, varlen_mask, scale)
    return _attend_by_blocks(query, key, value, varlen_mask, scale, obstacle)


@torch.compiler.disable
def _attend_by_blocks(
    query: Tensor, key: Tensor, value: Tensor, varlen_mask: VarlenMask, scale: float | None, obstacle: str
) -> Tensor:
    def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if query.is_cuda and (group := query.shape[1] // key.shape[1]) > 1:
            # The kernel that takes masks and fp32 has no grouped heads.
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        options = {"is_causal": varlen_mask.causal and mask is None, "enable_gqa": query.shape[1] != key.shape[1]}
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, **options).transpose(1, 2)

    return by_blocks(sdpa, query, key, value, varlen_mask, obstacle)
