"""Writing a model and its processor as a folder for stock transformers, and checking that it answers the same."""

import logging
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image

from m4.errors import UsageError
from m4.models.idefics.writing import as_stock_model
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3


def write_stock_folder(model: VLOOMForCausalLM, processor: VLOOMProcessor, format: str, folder: Path) -> float:
    """`model` is in fp32. Returns the largest difference between its logits and those of what was written."""
    as_stock_model(model, format).save_pretrained(folder)
    _stock_processor(processor, format).save_pretrained(folder)
    if format == "idefics" and not model.config.hide_image_after_eos:
        logger.warning("Idefics' processor hides a picture after an EOS token; this model kept it in sight.")
    difference = _largest_difference(model, processor, format, folder)
    if not difference <= TOLERANCE:
        grid = model.config.vision_grid
        hint = " Idefics3 misplaces patches unless their number a side, set by image_size, is a power of two."
        hint = hint if format == "idefics3" and grid & (grid - 1) else ""
        raise UsageError(f"As {format}, the model's logits change by {difference:.2g}, so nothing was exported.{hint}")
    return difference


def _stock_processor(processor: VLOOMProcessor, format: str) -> hf.ProcessorMixin:
    settings, tokenizer = processor.image_processor.settings, deepcopy(processor.tokenizer)
    resample = Image.Resampling[settings.interpolation.upper()]
    common = {"image_mean": list(settings.mean), "image_std": list(settings.std), "resample": resample}
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    # Idefics' processor writes BOS by itself; Idefics3's leaves it to the tokenizer.
    tokenizer.add_eos_token, tokenizer.add_bos_token = False, format == "idefics3" and bool(processor.start)
    if format == "idefics":
        if settings.resize == "longest":
            raise UsageError("vision_model_name: its preprocessing pads pictures, which Idefics' cannot.")
        images = hf.IdeficsImageProcessor(image_size=settings.size, **common)
        if settings.resize == "shortest" or settings.crop_fraction != 1:
            logger.warning("Idefics' processor stretches pictures to a square; this model's cropped them.")
        return hf.IdeficsProcessor(images, tokenizer, image_size=settings.size)
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": settings.longest_edge},
        max_image_size={"longest_edge": settings.size},
        do_image_splitting=settings.split,
        **common,
    )
    return hf.Idefics3Processor(images, tokenizer, processor.image_seq_len, processor.chat_template)


@torch.no_grad()
def _largest_difference(model: VLOOMForCausalLM, processor: VLOOMProcessor, format: str, folder: Path) -> float:
    """Through the folder alone: its processor must give our ids, and its model our logits."""
    stock = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    stock_processor = hf.AutoProcessor.from_pretrained(folder)
    bands = Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)
    picture, text = Image.merge("RGB", bands), "A picture of"
    inputs: Any
    if format == "idefics":
        ours = processor(text="<image>" + text, images=picture, return_tensors="pt")
        inputs = stock_processor(text=[[picture, text]], return_tensors="pt")
    else:
        # Tiles would only cost time.
        options: dict[str, Any] = {
            "text": "<image>" + text,
            "images": [picture],
            "do_image_splitting": False,
            "return_tensors": "pt",
        }
        ours, inputs = processor(**options), stock_processor(**options)
    if not torch.equal(ours["input_ids"], inputs["input_ids"]):
        raise UsageError(f"The {format} processor gives other token ids than this model's, so nothing was exported.")
    inputs["pixel_values"] = ours["pixel_values"][None]
    return float((stock(**inputs).logits - model(**ours).logits[..., : model.config.num_tokens]).abs().max())
