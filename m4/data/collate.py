"""From rows to the tensors of one micro-batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from m4.data.encoding import DocumentEncoder
from m4.data.packing import Row
from m4.data.padding import padded_length
from m4.data.settings import DataSettings, SourceSettings
from m4.models.loss import IGNORE_INDEX


@dataclass
class Batch:
    inputs: dict[str, Tensor]
    # The source of each token, and -1 for padding.
    sources: Tensor

    def on(self, device: torch.device) -> dict[str, Any]:
        if device.type == "cpu":
            return self.inputs
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in self.inputs.items()}


@dataclass(frozen=True)
class Collator:
    encoder: DocumentEncoder
    settings: DataSettings
    sources: list[SourceSettings]
    # False for a model that cannot keep packed documents apart: each then gets a padded row of its own.
    packs: bool = True
    # True where attention costs no more in one long row, which needs no padding.
    joins_rows: bool = False

    def __call__(self, rows: list[Row]) -> Batch:
        """No rows give one of padding, for a rank that has to keep step with the others."""
        settings = self.settings
        lines = [row.segments for row in rows] if self.packs else [[s] for row in rows for s in row.segments]
        if (
            lines
            and self.joins_rows
            and settings.packing
            and not (settings.pad_to_length or settings.pad_to_multiple_of)
        ):
            lines = [[segment for line in lines for segment in line]]
        lengths = [sum(len(segment.ids) for segment in line) for line in lines]
        length = padded_length(max([2, *lengths]), settings.pad_to_length, settings.pad_to_multiple_of)
        ids = torch.full((max(1, len(lines)), length), self.encoder.pad_id)
        labels, sources = torch.full_like(ids, IGNORE_INDEX), torch.full_like(ids, -1)
        positions = torch.zeros_like(ids)
        for index, line in enumerate(lines):
            start = length - lengths[index] if settings.padding_side == "left" else 0
            for segment in line:
                span = slice(start, start + len(segment.ids))
                ids[index, span], sources[index, span] = torch.from_numpy(segment.ids), segment.source
                labels[index, span] = torch.from_numpy(np.where(segment.learned, segment.ids, IGNORE_INDEX))
                positions[index, span] = torch.arange(len(segment.ids))
                start = span.stop
        mask = sources >= 0
        mask[:, 0] |= not lines
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": positions, "labels": labels}
        if pixels := [segment.pixels for line in lines for segment in line if segment.pixels is not None]:
            inputs["pixel_values"] = self.encoder.images.normalize(torch.from_numpy(np.concatenate(pixels)))
        if any(source.loss_weight != 1 for source in self.sources):
            inputs["loss_weights"] = torch.tensor([source.loss_weight for source in self.sources])[sources]
        return Batch(inputs, sources)

    def micro_batches(self, rows: list[Row], size: int, count: int) -> list[Batch]:
        return [self(rows[index * size : (index + 1) * size]) for index in range(count)]
