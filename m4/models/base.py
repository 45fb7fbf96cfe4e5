"""The three ways in to a composed model, with or without ZeRO-3."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig

from m4.compat.transformers import Model, is_initialized, local_torch_dtype, no_init_weights
from m4.distributed import ranks, zero
from m4.errors import UsageError, some_of
from m4.hub.models import push_saved
from m4.models import vision
from m4.models.config import VLOOMConfig
from m4.models.idefics.reading import foreign_format, imported_weights
from m4.models.language.decoupled import DecoupledEmbedding, DecoupledLinear
from m4.models.loading import arguments, initialization
from m4.models.loading.pretrained_language import load_language_model
from m4.models.loading.resolve import forget_backbones
from m4.models.loading.sources import Source, located, take_hub_options
from m4.models.loading.weights import WeightFiles, load_weights
from m4.models.vision.features import end_at_feature_layer

PathLike = str | os.PathLike[str]
# The config and hub options of the composition under way: override_vision_model's signature has no place for them.
_ENCODER_REQUEST: ContextVar[tuple[Any, dict[str, Any]]] = ContextVar("encoder_request")


@contextmanager
def _requested_as(config: PreTrainedConfig, hub_options: dict[str, Any]) -> Iterator[None]:
    token = _ENCODER_REQUEST.set((config, hub_options))
    try:
        yield
    finally:
        _ENCODER_REQUEST.reset(token)


class VLOOMPreTrainedModelBase(Model):
    """A model around a pretrained language model and a pretrained vision encoder.

    A subclass's constructor takes `(config, vision_model=None)` and keeps the encoder that it is given. The language
    model's weights go to `self.language_model` or, without one, to the weights here that have their names.
    """

    config_class = VLOOMConfig
    supports_gradient_checkpointing = True
    # The backbones say for themselves what they support.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: PreTrainedConfig, vision_model: nn.Module | None = None) -> None:
        super().__init__(config)

    @classmethod
    def from_pretrained_models(cls, language_model_name: PathLike | None = None, **kwargs: Any) -> Self:
        """A new model from two pretrained ones. Keywords are settings, and override those of `config=`."""
        return cls.from_pretrained(language_model_name, new_model=True, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike | None,
        *,
        is_resume: bool = False,
        new_model: bool = False,
        config: PreTrainedConfig | PathLike | None = None,
        seq_len: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """A finished model; with `new_model`, a new one; with `is_resume`, a skeleton for a checkpoint to fill.

        A `seq_len` above the language model's position limit raises that limit, where its weights allow.
        """
        if is_resume and new_model:
            raise UsageError("is_resume and new_model exclude each other: a resumed model's weights are not new.")
        name = None if pretrained_model_name_or_path is None else os.fspath(pretrained_model_name_or_path)
        hub, dtype = take_hub_options(kwargs), arguments.take_dtype(kwargs)
        wants_report, report = kwargs.pop("output_loading_info", False), {}
        saved = None if new_model or name is None else Source(name, hub)
        if saved and config is None and not (is_resume and "vision_model_name" in kwargs):
            config = arguments.saved_config(cls.config_class, saved)
        config = arguments.as_config(cls.config_class, config, kwargs)
        if new_model or (is_resume and getattr(config, "text_config", config) is None):
            arguments.name_language_model(config, name, hub)
        if new_model:
            forget_backbones(config)
        foreign = None if saved is None or is_resume else foreign_format(saved)
        # transformers cannot load these, so its device maps and quantisation are not to be had.
        streamed = foreign or zero.is_deepspeed_zero_init_enabled()
        if new_model or is_resume or streamed:
            arguments.refuse_leftovers(kwargs)
        arguments.complete(config, hub, seq_len, dtype, from_saved=not new_model)

        if new_model:
            model = cls._compose(config, name, hub)
        elif is_resume:
            model = cls._skeleton(config)
            model._note_origin(saved)
        elif saved is None:
            raise UsageError("Name the folder or hub id of a saved model.")
        elif streamed:
            model = cls._skeleton(config)
            load_weights(model, imported_weights(saved, foreign) if foreign else WeightFiles.at(saved))
            model._note_origin(saved)
            model.weights_are_ready()
        else:
            model, report = cls._load_whole(saved, config, kwargs)
        # So that VLOOMProcessor.for_model reads the same revision. A token is not kept.
        model.hub_options = {key: value for key, value in hub.items() if key not in ("token", "proxies")}
        model.eval()
        return (model, report) if wants_report else model

    @classmethod
    def from_config(cls, config: PreTrainedConfig | PathLike, *, seq_len: int | None = None, **kwargs: Any) -> Self:
        """A model with random weights throughout."""
        seed = initialization.draw_seed()
        hub, dtype = take_hub_options(kwargs), arguments.take_dtype(kwargs)
        config = arguments.as_config(cls.config_class, config, kwargs)
        arguments.refuse_leftovers(kwargs)
        arguments.complete(config, hub, seq_len, dtype, from_saved=True)
        with initialization.seeded(seed, "vision_model"):
            encoder = vision.build_encoder(config.vision_config, config.dtype)
        model = cls._skeleton(config, encoder)
        model._initialize_all_but(set(), encoder, seed)
        model.weights_are_ready()
        return model

    @classmethod
    def override_vision_model(
        cls, model: Any, vision_model_name: Any, vision_model_params: Any, torch_dtype: Any
    ) -> None:
        """Load an encoder whole, outside `zero.Init`, and copy it into `model.vision_model`, which may be sharded."""
        config, hub = _ENCODER_REQUEST.get((getattr(model, "config", None), {}))
        size = getattr(config, "image_size", None)
        dtype = arguments.parse_dtype(torch_dtype) or torch.float32
        encoder = vision.load_encoder(vision_model_name, vision_model_params, size, dtype, hub)
        end_at_feature_layer(encoder, getattr(config, "vision_config", None))
        zero.copy_weights(encoder, model.vision_model)

    @classmethod
    def override_vision_model_wrapper(
        cls, model: Any, config: PreTrainedConfig, vision_model_name: Any, vision_model_params: Any, torch_dtype: Any
    ) -> None:
        """Says where the encoder lives: pass on the module whose `vision_model` it is."""
        holders = [module for module in model.modules() if "vision_model" in dict(module.named_children())]
        if not holders:
            raise UsageError(f"{cls.__name__} has no vision_model. Override override_vision_model_wrapper.")
        cls.override_vision_model(holders[0], vision_model_name, vision_model_params, torch_dtype)

    def apply_freezing(self) -> None:
        """Set `requires_grad` as the config says. Loading does this; call it after changing a `freeze_*` setting."""
        for module in self.modules():
            if isinstance(module, DecoupledEmbedding | DecoupledLinear):
                module.freeze_pretrained(module.partially_freeze)

    def save_pretrained(self, save_directory: PathLike, *args: Any, **kwargs: Any) -> None:
        """When the model is sharded every rank must call this; the first one writes."""
        if zero.has_shards(self) and kwargs.get("state_dict") is None:
            weights, whole = self.state_dict(keep_vars=True), {}
            for weight in {id(weight): weight for weight in weights.values()}.values():
                value = zero.read(weight)
                whole[id(weight)] = value if ranks.is_main() else None
            if not ranks.is_main():
                return
            kwargs["state_dict"] = {name: whole[id(weight)] for name, weight in weights.items()}
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("private", True)
        super().save_pretrained(save_directory, *args, **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """One commit, with a model card. Takes `private` (default true), `revision`, `token` and `commit_message`."""
        return push_saved(self, repo_id, options)

    def _init_weights(self, module: Any) -> None:
        own = list(module.parameters(recurse=False))
        if not hasattr(module, "reset_parameters"):
            super()._init_weights(module)
        elif not all(map(is_initialized, own)):
            module.reset_parameters()

    def weights_are_ready(self) -> None:
        """Called once a skeleton has its weights. Whoever fills one from `is_resume` calls it, on every rank."""

    @classmethod
    def _skeleton(cls, config: PreTrainedConfig, encoder: nn.Module | None = None) -> Self:
        """The modules, sharded under ZeRO-3, with whatever their memory held for weights."""
        with torch.random.fork_rng(devices=[]):
            if encoder is None:
                encoder = vision.build_encoder(config.vision_config, config.dtype)
            with local_torch_dtype(config.dtype), no_init_weights(), zero.sharded_if_enabled(encoder):
                model = cls(config, vision_model=encoder)
        model.tie_weights()
        model.apply_freezing()
        return model

    @classmethod
    def _compose(cls, config: PreTrainedConfig, name: str | None, hub: dict[str, Any]) -> Self:
        seed = initialization.draw_seed()
        name = getattr(config, "language_model_name", None) or name
        source = located(name, getattr(config, "language_model_params", {}), hub)[0] if name else None
        files = source and WeightFiles.at(source)
        with initialization.seeded(seed, "vision_model"):
            encoder = vision.build_encoder(config.vision_config, config.dtype)
            model = cls._skeleton(config, encoder)
            if config.vision_model_name:
                params = getattr(config, "vision_model_params", None)
                with _requested_as(config, hub):
                    cls.override_vision_model_wrapper(model, config, config.vision_model_name, params, config.dtype)
        loaded = load_language_model(model, files) if files else set()
        model._initialize_all_but(loaded, encoder, seed)
        model._adopt_generation_config(source)
        model.weights_are_ready()
        return model

    def _initialize_all_but(self, loaded: set[int], encoder: nn.Module, seed: int) -> None:
        done = loaded | {id(parameter) for parameter in encoder.parameters()}
        wanted = {name for name, weight in self.named_parameters(remove_duplicate=False) if id(weight) not in done}
        initialization.initialize(self, seed, wanted.__contains__)

    def _note_origin(self, source: Source | None) -> None:
        if source:
            self.name_or_path = self.config.name_or_path = source.name
            self._adopt_generation_config(source)

    def _adopt_generation_config(self, source: Source | None) -> None:
        """Take the source's, and make sure that it stops at the token with which training ends a document."""
        if not self.can_generate():
            return
        if source and (saved := source.json("generation_config.json")):
            self.generation_config = GenerationConfig.from_dict(saved | {"_from_model_config": False})
        generation = self.generation_config
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        stops = [
            stop for stop in dict.fromkeys([*known, getattr(self.config, "eos_token_id", None)]) if stop is not None
        ]
        if stops:
            generation.eos_token_id = stops if len(stops) > 1 else stops[0]
            if generation.pad_token_id is None:
                generation.pad_token_id = stops[0]

    @classmethod
    def _load_whole(cls, source: Source, config: PreTrainedConfig, kwargs: dict[str, Any]) -> Any:
        """transformers' own loading, with its device maps and quantisation."""
        WeightFiles.at(source)
        encoder = vision.build_encoder(config.vision_config, config.dtype)
        stored = encoder.state_dict()
        # transformers empties the buffers that are not stored, and knows how to refill only its own.
        computed = {name: buffer for name, buffer in encoder.named_buffers() if name not in stored}
        kwargs |= {"config": config, "dtype": config.dtype, "use_safetensors": True, "output_loading_info": True}
        model, report = super().from_pretrained(source.name, encoder, **source.options, **kwargs)
        # A subclass may add weights to a model that another class saved.
        if report["missing_keys"] and config.architectures in (None, [cls.__name__]):
            raise UsageError(f"{source.name!r} has no weights for {some_of(report['missing_keys'])}.")
        for name, buffer in computed.items():
            encoder.get_buffer(name).copy_(buffer)
        model.apply_freezing()
        return model, report
