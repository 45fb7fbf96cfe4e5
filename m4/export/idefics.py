"""The format of transformers' Idefics."""

import logging
from functools import partial
from typing import Any

import transformers as hf
from PIL import Image

from m4.export.check import QUESTION, StockFormat
from m4.export.preprocessing import image_options, stock_tokenizer
from m4.families.composed.as_idefics import as_stock_model
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor

logger = logging.getLogger(__name__)


def stock_processor(model: VLOOMForCausalLM, processor: VLOOMProcessor) -> hf.ProcessorMixin:
    settings = processor.image_processor.settings
    if settings.resize == "shortest" or settings.crop_fraction != 1:
        logger.warning("Idefics' processor stretches images to a square; this model's cropped them.")
    if not model.config.hide_image_after_eos:
        logger.warning("Idefics' processor hides an image after an EOS token; this model kept it in sight.")
    images = hf.IdeficsImageProcessor(image_size=settings.size, **image_options(processor))
    # Idefics' processor writes BOS by itself.
    return hf.IdeficsProcessor(images, stock_tokenizer(processor, adds_bos=False), image_size=settings.size)


def prompts(ours: VLOOMProcessor, stock: Any, image: Image.Image) -> tuple[Any, Any]:
    """Idefics has no chat template, and may fit an image in another way, which has been warned of."""
    own, theirs = (
        ours(text="<image>" + QUESTION, images=image, return_tensors="pt"),
        stock(text=[[image, QUESTION]], return_tensors="pt"),
    )
    return own, {**theirs, "pixel_values": own["pixel_values"][None]}


FORMAT = StockFormat("idefics", partial(as_stock_model, format="idefics"), stock_processor, prompts)
