"""The format of transformers' Idefics."""

import logging
from typing import Any

import transformers as hf
from PIL import Image

from m4.errors import UsageError
from m4.export.preprocessing import image_options, stock_tokenizer
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor

logger = logging.getLogger(__name__)

NAME = "idefics"


def stock_processor(model: VLOOMForCausalLM, processor: VLOOMProcessor) -> hf.ProcessorMixin:
    settings = processor.image_processor.settings
    if settings.resize == "pad":
        raise UsageError("image_fit is 'pad', and Idefics' processor cannot pad pictures.")
    if settings.resize == "longest":
        raise UsageError("vision_model_name: its preprocessing pads pictures, which Idefics' cannot.")
    if settings.resize == "shortest" or settings.crop_fraction != 1:
        logger.warning("Idefics' processor stretches pictures to a square; this model's cropped them.")
    if not model.config.hide_image_after_eos:
        logger.warning("Idefics' processor hides a picture after an EOS token; this model kept it in sight.")
    images = hf.IdeficsImageProcessor(image_size=settings.size, **image_options(processor))
    # Idefics' processor writes BOS by itself.
    return hf.IdeficsProcessor(images, stock_tokenizer(processor, adds_bos=False), image_size=settings.size)


def prompts(ours: VLOOMProcessor, stock: Any, picture: Image.Image, text: str) -> tuple[Any, Any]:
    return ours(text="<image>" + text, images=picture, return_tensors="pt"), stock(
        text=[[picture, text]], return_tensors="pt"
    )


def likely_cause(model: VLOOMForCausalLM) -> str:
    return ""
