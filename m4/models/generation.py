"""Carrying pictures through transformers' generation loop: encoded once, seen by every new token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationMixin

from m4.distributed import ranks, zero
from m4.errors import UsageError
from m4.models import layout
from m4.models.fusion.blocks import Pictures


def remember_pictures(cache: Cache | None, pictures: Pictures | None, last_seen: Tensor) -> None:
    """Keep with the cache what its rows last saw, for callers who continue from it by hand."""
    if cache is not None and pictures is not None:
        cache.vloom_pictures = pictures, last_seen


def recall_pictures(cache: Cache | None, rows: int) -> tuple[Pictures | None, Tensor | None]:
    if cache is None or not hasattr(cache, "vloom_pictures") or not cache.get_seq_length():
        return None, None
    pictures, last_seen = cache.vloom_pictures
    if rows % len(last_seen):
        raise UsageError(f"The cache was filled with {len(last_seen)} rows and cannot be continued with {rows}.")
    return pictures, last_seen.repeat_interleave(rows // len(last_seen))


class PictureGenerationMixin(GenerationMixin):
    @torch.no_grad()
    def generate(
        self, inputs: Tensor | None = None, *args: Any, pixel_values: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """transformers' `generate`, with the processor's `pixel_values`."""
        input_ids = kwargs.pop("input_ids", inputs)
        if input_ids is None:
            raise UsageError("generate needs input_ids. Make them with VLOOMProcessor.")
        layout.drop_implied_masks(kwargs)
        mask = kwargs.get("attention_mask")
        real = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask[:, -input_ids.shape[1] :].bool()
        if not real[:, -1].all():
            raise UsageError("Prompts must be padded on the left to generate. Use padding_side='left'.")
        if pixel_values is not None:
            pixel_values = pixel_values.to(self.device)
        ids, real = input_ids.to(self.device), real.to(self.device)
        # Given only the new tokens, the pictures of the earlier ones are the cache's.
        earlier = 0 if mask is None else mask.shape[1] - ids.shape[1]
        cache = kwargs.get("cache", kwargs.get("past_key_values")) if earlier else None
        pictures, index = self.place_pictures(ids, pixel_values, real, torch.zeros_like(real), cache)
        index = F.pad(index, (earlier, 0), value=layout.NO_PICTURE)
        if zero.has_shards(self) and ranks.world_size() > 1:
            # A rank that is done must go on lending its shards.
            kwargs.setdefault("synced_gpus", True)
        # Beam search repeats the rows of the index; the pictures that it points to are shared.
        return super().generate(input_ids, *args, pictures=pictures, picture_index=index, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Tensor, picture_index: Any = None, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
        length, cache = inputs["input_ids"].shape[1], inputs.get("cache")
        end = max(input_ids.shape[1], length + (0 if cache is None else int(cache.get_seq_length())))
        columns = torch.arange(end - length, end, device=picture_index.device)
        index = picture_index[:, columns.clamp(max=picture_index.shape[1] - 1)]
        if self.config.fusion == "inline":
            index = index.masked_fill(columns >= picture_index.shape[1], layout.NO_PICTURE)
        elif self.config.hide_image_after_eos:
            ended = self.hides_picture(input_ids[:, picture_index.shape[1] - 1 :]).cumsum(-1) > 0
            hidden = F.pad(ended, (picture_index.shape[1], 0))[:, columns.to(ended.device)]
            index = index.masked_fill(hidden.to(index.device), layout.NO_PICTURE)
        return inputs | {"picture_index": index}
