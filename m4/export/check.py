"""Checking that stock transformers gives an exported folder the answers that our model gives."""

from pathlib import Path
from typing import Any, Protocol

import torch
import transformers as hf
from PIL import Image

from m4.errors import UsageError
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor

TOLERANCE = 1e-3


class StockFormat(Protocol):
    NAME: str

    def stock_processor(self, model: VLOOMForCausalLM, processor: VLOOMProcessor) -> hf.ProcessorMixin: ...

    def prompts(self, ours: VLOOMProcessor, stock: Any, picture: Image.Image, text: str) -> tuple[Any, Any]:
        """The picture and then the text, from each of the two processors."""

    def likely_cause(self, model: VLOOMForCausalLM) -> str:
        """A sentence on why the logits differ, or nothing."""


@torch.no_grad()
def check_same_answers(model: VLOOMForCausalLM, processor: VLOOMProcessor, format: StockFormat, folder: Path) -> float:
    """The folder's processor must give our ids, and its model our logits. Returns their largest difference."""
    stock = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    bands = Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)
    picture = Image.merge("RGB", bands)
    ours, inputs = format.prompts(processor, hf.AutoProcessor.from_pretrained(folder), picture, "A picture of")
    if not torch.equal(ours["input_ids"], inputs["input_ids"]):
        raise UsageError(
            f"The {format.NAME} processor gives other token ids than this model's, so nothing was exported."
        )
    inputs["pixel_values"] = ours["pixel_values"][None]
    difference = float((stock(**inputs).logits - model(**ours).logits[..., : model.config.num_tokens]).abs().max())
    if not difference <= TOLERANCE:
        raise UsageError(
            f"As {format.NAME}, the model's logits change by {difference:.2g}, so nothing was exported."
            + format.likely_cause(model)
        )
    return difference
