"""The format of transformers' LFM2-VL, which keeps an image's shape, with any language model inside."""

import transformers as hf

from m4.export.check import StockFormat
from m4.export.preprocessing import image_options, stock_tokenizer
from m4.families.composed.as_stock import as_lfm2_vl
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor


def stock_processor(model: VLOOMForCausalLM, processor: VLOOMProcessor) -> hf.ProcessorMixin:
    settings = processor.image_processor.settings
    images = hf.Lfm2VlImageProcessor(
        downsample_factor=settings.merge,
        do_image_splitting=False,
        min_image_tokens=1,
        max_image_tokens=settings.max_tokens,
        encoder_patch_size=settings.patch,
        **image_options(processor),
    )
    # Its processor adds no BOS, and the template does.
    return hf.Lfm2VlProcessor(images, stock_tokenizer(processor, adds_bos=False), processor.chat_template)


FORMAT = StockFormat("lfm2_vl", as_lfm2_vl, stock_processor)
