"""A stock causal language model, with its embedding and head decoupled."""

import logging
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from m4.compat.transformers import keep_soft_caps, tie_also
from m4.errors import UsageError
from m4.models.language.decoupled import DecoupledEmbedding, decouple
from m4.models.language.embedding import let_added_tokens_pass
from m4.models.loading.tying import meta_model

logger = logging.getLogger(__name__)


def build_language_model(config: PreTrainedConfig, num_pretrained_tokens: int) -> PreTrainedModel:
    """`config.vocab_size` rows in all, of which those after `num_pretrained_tokens` are added ones."""
    rows, padding_id = config.vocab_size, getattr(config, "pad_token_id", None)
    config.vocab_size = num_pretrained_tokens
    if padding_id is not None and padding_id >= num_pretrained_tokens:
        config.pad_token_id = None
    try:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype(), trust_remote_code=False)
    finally:
        config.vocab_size, config.pad_token_id = rows, padding_id
    keep_soft_caps(model.config)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
        raise UsageError(f"{config.model_type} models cannot be composed: they have no plain embedding and head.")
    decouple(model, embedding, rows - num_pretrained_tokens)
    decouple(model, head, rows - num_pretrained_tokens)
    tie_added_rows(model)
    let_added_tokens_pass(model, num_pretrained_tokens)
    return model


def vocabulary_names(model: PreTrainedModel) -> tuple[str, str]:
    """What the embedding and the head are called."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def tie_added_rows(model: PreTrainedModel) -> None:
    """Where the pretrained head is tied to the embedding, tie the added rows too."""
    embedding, head = vocabulary_names(model)
    if f"{head}.weight" in model.all_tied_weights_keys and model.get_input_embeddings().num_additional_embeddings:
        tie_also(model, {f"{head}.additional_fc.weight": f"{embedding}.additional_embedding.weight"})


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return module
    raise UsageError(f"{model.config.model_type} models have no list of decoder layers. Use fusion='inline'.")


def fit_sequence_length(config: PreTrainedConfig, seq_len: int) -> None:
    """Raise the position limit to `seq_len`, unless the weights depend on it."""
    limit = getattr(config, "max_position_embeddings", None)
    if limit is None or limit < 0 or seq_len <= limit:
        return
    longer = deepcopy(config)
    longer.max_position_embeddings = seq_len
    if _weight_shapes(longer) != _weight_shapes(config):
        raise UsageError(
            f"seq_len is {seq_len}, but this {config.model_type} model has a learned table of {limit} positions "
            f"(max_position_embeddings). Set seq_len to {limit} or less."
        )
    logger.warning(
        "Raising max_position_embeddings from %d to seq_len, %d. The model has not learned the new positions.",
        limit,
        seq_len,
    )
    config.max_position_embeddings = seq_len


def _weight_shapes(config: PreTrainedConfig) -> dict[str, Any]:
    return {name: weight.shape for name, weight in meta_model(AutoModelForCausalLM, config).state_dict().items()}


def decouple_tables(model: PreTrainedModel, num_pretrained_tokens: int) -> None:
    """Give a model whose `language_model` was built with plain tables the decoupled ones of `build_language_model`."""
    embedding, head = model.language_model.get_input_embeddings(), model.language_model.get_output_embeddings()
    if isinstance(embedding, DecoupledEmbedding) or type(head) is not nn.Linear:
        return
    added, device = embedding.num_embeddings - num_pretrained_tokens, embedding.weight.device
    # Taken from new modules, since zero.Init shards a weight only when its module is built.
    embedding.weight = nn.Embedding(num_pretrained_tokens, embedding.embedding_dim, device=device).weight
    shorter = nn.Linear(head.in_features, num_pretrained_tokens, head.bias is not None, device=device)
    head.weight, head.bias = shorter.weight, shorter.bias
    embedding.num_embeddings = head.out_features = num_pretrained_tokens
    if (embedding.padding_idx or 0) >= num_pretrained_tokens:
        embedding.padding_idx = None
    decouple(model, embedding, added)
    decouple(model, head, added)
    tie_added_rows(model.language_model)


def language_classes(config: PreTrainedConfig) -> list[Any]:
    """The model's classes, with a head and without. This imports them."""
    return [
        mapping[type(config)] for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING) if type(config) in mapping
    ]
