"""Carrying pictures through transformers' generation loop: encoded once, seen by every new token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin

from m4.compat.transformers import CACHE
from m4.distributed import ranks, zero
from m4.distributed.devices import without_planned_attention
from m4.errors import UsageError
from m4.models.fusion.base import NO_PICTURE
from m4.models.language.decoupled import check_token_ids
from m4.models.stock_inputs import drop_implied_masks


class PictureGenerationMixin(GenerationMixin):
    @torch.no_grad()
    def generate(
        self, inputs: Tensor | None = None, *args: Any, pixel_values: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """transformers' `generate`, with the processor's `pixel_values`."""
        input_ids = kwargs.pop("input_ids", inputs)
        if input_ids is None:
            raise UsageError("generate needs input_ids. Make them with VLOOMProcessor.")
        drop_implied_masks(kwargs)
        if (cache := kwargs.pop("past_key_values", kwargs.pop("cache", None))) is not None:
            kwargs[CACHE] = cache
        ids, mask = input_ids.cpu(), kwargs.get("attention_mask")
        check_token_ids(ids, self.config.text_config.vocab_size)
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask[:, -ids.shape[1] :].cpu().bool()
        if not real[:, -1].all():
            raise UsageError("Prompts must be padded on the left to generate. Use padding_side='left'.")
        if pixel_values is not None:
            pixel_values = pixel_values.to(self.device)
        if zero.has_shards(self) and ranks.world_size() > 1:
            # A rank that is done must go on lending its shards.
            kwargs.setdefault("synced_gpus", True)
        # Given only the new tokens, the pictures of the earlier ones are the cache's.
        earlier = 0 if mask is None else mask.shape[1] - ids.shape[1]
        with without_planned_attention():
            pictures, index = self.place_pictures(
                ids, pixel_values, real, torch.zeros_like(real), cache if earlier else None
            )
            # Beam search repeats the rows of the index; the pictures that it points to are shared.
            index = F.pad(index, (earlier, 0), value=NO_PICTURE)
            return super().generate(input_ids, *args, pictures=pictures, picture_index=index, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Tensor, picture_index: Any = None, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
        length, cache = inputs["input_ids"].shape[1], inputs.get(CACHE)
        end = max(input_ids.shape[1], length + (0 if cache is None else int(cache.get_seq_length())))
        columns = torch.arange(end - length, end, device="cpu")
        return inputs | {"picture_index": self.fusion.continued(picture_index.cpu(), input_ids, columns)}
