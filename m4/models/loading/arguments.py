"""From the keywords of `from_pretrained` and its siblings to one complete config."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from m4.errors import UsageError, suggestion
from m4.models.config import VLOOMConfig
from m4.models.idefics.reading import foreign_format, imported_config
from m4.models.language.building import fit_sequence_length
from m4.models.language.templates import TEMPLATE_FILE, read_chat_template
from m4.models.loading.resolve import resolve
from m4.models.loading.sources import PINS, Source
from m4.models.settings import ModelSettings

# transformers' Auto classes and pipelines pass these along.
_BOOKKEEPING = ("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "low_cpu_mem_usage")


def parse_dtype(value: Any) -> torch.dtype | None:
    if value is None or value == "auto":
        return None
    dtype = getattr(torch, value.removeprefix("torch."), None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UsageError(f"dtype must be a floating-point torch dtype, its name or 'auto', not {value!r}.")
    return dtype


def take_dtype(keywords: dict[str, Any]) -> Any:
    given = [value for name in ("dtype", "torch_dtype") if (value := keywords.pop(name, None)) is not None]
    if len({parse_dtype(value) for value in given}) > 1:
        raise UsageError(f"dtype and torch_dtype disagree: {given[0]} and {given[1]}. Give one of them.")
    return given[0] if given else None


def saved_config(config_class: Any, source: Source) -> PreTrainedConfig:
    values = source.json("config.json")
    if values is None:
        raise UsageError(
            f"{source.name!r} has no config.json. Name a folder or hub id that holds a saved model; `vloom export` "
            "makes one of a checkpoint."
        )
    if foreign_format(source):
        return imported_config(source)
    if "vision_model_name" not in values:
        raise UsageError(
            f"{source.name!r} is a {values.get('model_type')} model, not a composed one. To build on a language "
            "model, use from_pretrained_models (model.language_model_name in a run)."
        )
    if values.get("chat_template") and source.file(TEMPLATE_FILE):
        # The processor's, which may have been edited since.
        values["chat_template"] = read_chat_template(str(source.file(TEMPLATE_FILE)), {})
    return config_class.from_dict(values)


def config_folder(given: Any) -> Source | None:
    """Where a config lies that is given as a file, a folder or a hub id."""
    if not isinstance(given, str | os.PathLike):
        return None
    return Source(os.fspath(Path(given).parent if Path(given).is_file() else given))


def as_config(config_class: Any, given: Any, keywords: dict[str, Any]) -> PreTrainedConfig:
    """A private copy of the config, with the keywords that are settings taken out of `keywords` and applied."""
    if isinstance(given, str | os.PathLike):
        with (source := Source(os.fspath(given))).reading("the config"):
            config = config_class.from_pretrained(given if Path(given).exists() else source.folder("config.json"))
    else:
        config = config_class() if given is None else deepcopy(given)
    if isinstance(config, VLOOMConfig):
        config.change(**{name: keywords.pop(name) for name in ModelSettings.model_fields if name in keywords})
    config.update({name: keywords.pop(name) for name in list(keywords) if name in vars(config)})
    # Kept aside until the backbones' configs are there to receive them.
    config.requested_kernels = {
        f"_{name}": keywords.pop(name) for name in ("attn_implementation", "experts_implementation") if name in keywords
    }
    return config


def name_language_model(config: PreTrainedConfig, name: str | None, hub_options: dict[str, Any]) -> None:
    """A revision or subfolder belongs to the language model alone, so it moves from `hub_options` to its params."""
    if isinstance(config, VLOOMConfig):
        pinned = {key: value for key in PINS if (value := hub_options.pop(key, None))}
        config.language_model_params |= pinned
        config.language_model_name = name or config.language_model_name


def refuse_leftovers(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in _BOOKKEEPING and value is not None:
            raise UsageError(f"Unknown setting {name!r}.{suggestion(name, ModelSettings.model_fields)}")


def complete(
    config: PreTrainedConfig, hub_options: dict[str, Any], seq_len: int | None, dtype: Any, *, from_saved: bool
) -> None:
    """Resolve the config and settle the dtype: fp32 for a new model unless asked, since its weights are to train."""
    kernels = vars(config).pop("requested_kernels")
    resolve(config, hub_options)
    text_config = config.get_text_config()
    if seq_len is not None:
        fit_sequence_length(text_config, seq_len)
    stored = config.dtype if from_saved else None
    inherited = stored or (text_config.dtype if dtype == "auto" else None)
    config.dtype = parse_dtype(dtype) or parse_dtype(inherited) or torch.float32
    text_config.dtype = config.vision_config.dtype = config.dtype
    config.update({name: value for name, value in kernels.items() if value is not None})
