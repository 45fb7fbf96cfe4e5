"""Encoders from transformers: CLIP, SigLIP, ViT, DINOv2 and their like."""

import inspect
import logging
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import IMAGE_PROCESSOR_MAPPING, MODEL_MAPPING, AutoImageProcessor, AutoModel, PreTrainedConfig

from m4.compat.transformers import no_init_weights
from m4.errors import UsageError
from m4.models.loading.sources import Source, changed_config, described_config, located
from m4.models.loading.weights import WeightFiles, load_weights
from m4.models.vision.backend import EncoderRequest, ImageSettings, as_tokens

logger = logging.getLogger(__name__)


def describe(request: EncoderRequest) -> tuple[PreTrainedConfig, ImageSettings]:
    if not request.name:
        config = described_config(request.params, "vision_model")
        return config, ImageSettings(size=request.image_size or config.image_size)
    source, changes = located(request.name, request.params, request.hub_options)
    whole = _whole_config(source)
    config = changed_config(getattr(whole, "vision_config", whole), changes, "vision_model_params")
    if type(config) not in MODEL_MAPPING or "pixel_values" not in _forward_arguments(MODEL_MAPPING[type(config)]):
        raise UsageError(f"{request.name!r} is a {config.model_type} model, not a vision encoder.")
    settings = _image_settings(_image_processor(source, whole), getattr(config, "image_size", 224))
    return config, settings.model_copy(update={"size": request.image_size or settings.size})


def build(config: PreTrainedConfig) -> nn.Module:
    # A classifier's checkpoint has no pooler, and only the tokens are used.
    has_pooler = "add_pooling_layer" in inspect.signature(MODEL_MAPPING[type(config)]).parameters
    options = {"add_pooling_layer": False} if has_pooler else {}
    return AutoModel.from_config(config, dtype=torch.get_default_dtype(), trust_remote_code=False, **options)


def load(request: EncoderRequest) -> nn.Module:
    config = describe(request)[0]
    with no_init_weights() if request.name else nullcontext():
        encoder = build(config)
    if request.name:
        source, _ = located(request.name, request.params, request.hub_options)
        load_weights(encoder, WeightFiles.at(source), within=("vision_model", "vision_tower"))
    return encoder


def encode(encoder: Any, pixels: Tensor) -> Tensor:
    resized = pixels.shape[-1] != getattr(encoder.config, "image_size", None)
    interpolates = resized and "interpolate_pos_encoding" in _forward_arguments(type(encoder))
    options = {"interpolate_pos_encoding": True} if interpolates else {}
    return as_tokens(encoder(pixel_values=pixels, **options).last_hidden_state)


def _whole_config(source: Source) -> PreTrainedConfig:
    """Without transformers' warnings about the token ids of a text tower, which is never built here."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "_token_id" not in record.getMessage()

    theirs = logging.getLogger("transformers.configuration_utils")
    theirs.addFilter(is_relevant)
    try:
        return source.config()
    finally:
        theirs.removeFilter(is_relevant)


def _forward_arguments(model_class: Any) -> list[str]:
    return list(inspect.signature(model_class.forward).parameters)


def _image_processor(source: Source, config: PreTrainedConfig) -> Any:
    if any([source.file("preprocessor_config.json"), source.file("processor_config.json")]):
        with source.reading("the preprocessing"):
            return AutoImageProcessor.from_pretrained(source.folder(), trust_remote_code=False)
    logger.warning("%s has no preprocessor_config.json; using the defaults of %s.", source.name, config.model_type)
    classes = IMAGE_PROCESSOR_MAPPING.get(type(config), {})
    defaults = next(filter(None, classes.values()), None)
    processor = defaults() if defaults else None
    if processor is not None:
        processor.size = processor.crop_size = None
    return processor


def _image_settings(processor: Any, native_size: int) -> ImageSettings:
    if processor is None:
        return ImageSettings(size=native_size)
    sizes = {name: edge for name, edge in dict(processor.size or {}).items() if edge}
    scaled = sizes.get("shortest_edge") or sizes.get("height") or native_size
    crops = getattr(processor, "do_center_crop", False)
    size = processor.crop_size["height"] if crops and processor.crop_size else scaled
    fraction = getattr(processor, "crop_pct", None) or size / scaled
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    # Our pixels are always divided by 255; any other scale moves into the mean and deviation.
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    return ImageSettings.parse(
        {
            "size": size,
            "resize": "shortest" if "shortest_edge" in sizes or (crops and not sizes) else "squash",
            "crop_fraction": fraction,
            "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
            "mean": (np.broadcast_to(mean, 3) / scale).tolist(),
            "std": (np.broadcast_to(std, 3) / scale).tolist(),
        }
    )
