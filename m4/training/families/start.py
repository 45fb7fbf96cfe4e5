"""The composed model that a run starts with."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from m4.errors import UsageError
from m4.models import vision
from m4.models.language.tokens import add_tokens
from m4.models.language.vocabulary import smart_tokenizer_and_embedding_resize
from m4.models.loading.sources import located
from m4.models.loading.weights import WeightFiles, converted
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor
from m4.training.adapters import add_lora, plain_name
from m4.training.checkpoints.as_model import description_of, load_model, weights_at
from m4.training.config.settings import RunSettings

_CHANGEABLE = ("freeze_", "max_tiles_per_side", "chat_template", "image_fit")
_VOCABULARY = ("added_tokens", "resize_token_embeddings_multiple", "resize_token_embeddings_to_32x")


def loading_options(run: RunSettings, dtype: torch.dtype) -> dict[str, Any]:
    attention = run.train.attn_implementation
    return {
        "dtype": dtype,
        "seq_len": run.data.seq_len,
        "attn_implementation": attention and {"text_config": attention},
    }


def weightless_model(run: RunSettings) -> VLOOMForCausalLM:
    """The run's model on the meta device, for its shapes and its processor."""
    source, settings = run.model.pretrained, run.model.chosen()
    if source is not None:
        source = str(description_of(source))
        settings = {name: value for name, value in settings.items() if name.startswith(_CHANGEABLE)}
    with torch.device("meta"):
        model = VLOOMForCausalLM.from_pretrained(source, is_resume=True, seq_len=run.data.seq_len, **settings)
        if run.model.lora:
            add_lora(model, run.model.lora, run.train.seed)
    if source is not None:
        config = model.config
        config.added_tokens = list(dict.fromkeys([*config.added_tokens, *run.model.added_tokens]))
        config.additional_vocab_size += len(run.model.added_tokens)
    return model


def first_model(run: RunSettings, dtype: torch.dtype) -> tuple[VLOOMForCausalLM, VLOOMProcessor]:
    torch.manual_seed(run.train.seed)
    settings: dict[str, Any] = run.model.chosen()
    options = loading_options(run, dtype)
    if run.model.pretrained is None:
        model = VLOOMForCausalLM.from_pretrained_models(**settings, **options)
        return model, VLOOMProcessor.for_model(model)

    changes = {name: settings.pop(name) for name in list(settings) if name.startswith(_CHANGEABLE)}
    model = load_model(run.model.pretrained, **changes, **options)
    processor = VLOOMProcessor.for_model(model)
    for name, value in settings.items():
        if name not in _VOCABULARY and value != getattr(model.config, name):
            raise UsageError(
                f"model.{name} is {value!r}, but {run.model.pretrained} was built with "
                f"{getattr(model.config, name)!r}. With pretrained, only freezing, the vocabulary, the chat template "
                "and how images are fitted or tiled can change."
            )
    if settings.keys() & _VOCABULARY:
        add_tokens(processor.tokenizer, (), run.model.added_tokens)
        smart_tokenizer_and_embedding_resize(processor.tokenizer, model, run.model.resize_token_embeddings_multiple)
    return model, processor


def original_weights(
    model: VLOOMForCausalLM, pretrained: str | None, names: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Read some of `first_model`'s weights again, in the dtype that their files have."""
    config, weights = model.config, {plain_name(name): weight for name, weight in model.state_dict().items()}
    wanted = {name: weight for name, weight in weights.items() if name in names}
    if pretrained is not None:
        yield from converted(model, weights_at(pretrained), wanted)
        return

    def inside(part: str) -> dict[str, Tensor]:
        return {name.removeprefix(part): weight for name, weight in wanted.items() if name.startswith(part)}

    if config.language_model_name:
        files = WeightFiles.at(located(config.language_model_name, config.language_model_params, {})[0])
        for name, value in converted(model.language_model, files, inside("language_model."), ("language_model",)):
            yield f"language_model.{name}", value
    if config.vision_model_name and (asked := inside("vision_model.")):
        encoder = vision.load_encoder(
            config.vision_model_name, config.vision_model_params, config.image_size, torch.float32, {}
        )
        # The libraries give an encoder in fp32 whatever its files hold. If rounding loses nothing, those were no wider.
        if not all(torch.equal(weight, weight.to(config.dtype).float()) for weight in encoder.parameters()):
            yield from (
                (f"vision_model.{name}", value) for name, value in encoder.state_dict().items() if name in asked
            )
