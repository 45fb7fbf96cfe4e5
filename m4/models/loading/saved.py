"""Giving a model the weights of a saved one, which another class may have written."""

import logging
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

from accelerate import init_empty_weights
from transformers import GenerationConfig, PreTrainedConfig

from m4.compat.transformers import local_torch_dtype, no_init_weights
from m4.errors import UsageError, some_of
from m4.models import vision
from m4.models.config import VLOOMConfig
from m4.models.language.building import build_language_model
from m4.models.loading.custom_init import initialize_named
from m4.models.loading.generation_config import read_generation_config
from m4.models.loading.initialization import draw_seed
from m4.models.loading.sources import Source
from m4.models.loading.weights import WeightFiles, load_weights
from m4.models.parts import connector_names, is_own

logger = logging.getLogger(__name__)


def fill(model: Any, files: WeightFiles) -> None:
    """Load a skeleton's weights one at a time. Under ZeRO-3 every rank calls this."""
    names, may_be_new = model.state_dict().keys(), _may_be_new(model)
    loaded = load_weights(model, files, optional=frozenset(may_be_new))
    _settle_differences(model, files.origin, names - loaded, files.file_of.keys() - names)
    model.weights_are_ready()


def load_whole(load: Callable[..., Any], source: Source, config: PreTrainedConfig, kwargs: dict[str, Any]) -> Any:
    """With transformers' own `from_pretrained`, which has device maps and quantisation. Its report is returned too."""
    WeightFiles.at(source)
    encoder = vision.build_encoder(config.vision_config, config.dtype)
    # transformers empties the buffers that are not stored, and does not know how to refill them all.
    computed, language = _computed_buffers(encoder), {}
    if isinstance(config, VLOOMConfig) and config.num_pretrained_tokens and not config.architecture:
        with init_empty_weights(include_buffers=False), local_torch_dtype(config.dtype), no_init_weights():
            language = _computed_buffers(
                build_language_model(deepcopy(config.text_config), config.num_pretrained_tokens)
            )
    kwargs |= {"config": config, "dtype": config.dtype, "weights_only": True, "output_loading_info": True}
    model, report = load(source.folder("generation_config.json"), encoder, **kwargs)
    model.name_or_path = model.config.name_or_path = source.name
    if missing := set(report["missing_keys"]) - _may_be_new(model):
        raise UsageError(f"{source.name!r} has no weights for {some_of(missing)}.")
    for name, buffer in computed.items():
        encoder.get_buffer(name).copy_(buffer)
    for name, buffer in language.items():
        model.language_model.get_buffer(name).copy_(buffer)
    if getattr(config, "own_code", None) and (unsaved := connector_names(model) - model.state_dict().keys()):
        initialize_named(model, unsaved, draw_seed())
    _settle_differences(model, source.name, report["missing_keys"], report["unexpected_keys"])
    model.apply_freezing()
    return model, report


def _computed_buffers(module: Any) -> dict[str, Any]:
    stored = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name not in stored}


def adopt_generation_config(model: Any, source: Source | None) -> None:
    """Take the source's, and make sure that it stops at the token with which training ends a document."""
    if not model.can_generate():
        if not isinstance(model.config, VLOOMConfig):
            return
        model.generation_config = GenerationConfig.from_model_config(model.config.text_config)
    if source and (saved := read_generation_config(source)):
        model.generation_config = saved
    stop_also_at(model.generation_config, getattr(model.config, "eos_token_id", None))


def stop_also_at(generation: GenerationConfig, token: int | None) -> None:
    known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stops = [stop for stop in dict.fromkeys([*known, token]) if stop is not None]
    if stops:
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        if generation.pad_token_id is None:
            generation.pad_token_id = stops[0]


def _is_anothers(model: Any) -> bool:
    return is_own(type(model)) and model.config.architectures != [type(model).__name__]


def _may_be_new(model: Any) -> set[str]:
    """A user's class may add weights to a model that another class saved, but the backbones must be whole."""
    return connector_names(model) if _is_anothers(model) else set()


def _settle_differences(model: Any, origin: str, missing: Collection[str], unused: Collection[str]) -> None:
    if not _is_anothers(model):
        return
    name = type(model).__name__
    if missing:
        logger.warning("%s has no weights for these of %s, which start anew: %s.", origin, name, some_of(missing))
        initialize_named(model, missing, draw_seed())
    if unused := [key for key in unused if not key.startswith(("model.", "lm_head.", "language_model."))]:
        logger.warning("%s has no use for these weights of %s: %s.", name, origin, some_of(unused))
    model.config.architectures = [name]
