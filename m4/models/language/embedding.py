"""Calling a language model with embeddings, so that it gives what it gives with token ids."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from m4.compat.transformers import body_of


def embedded(model: PreTrainedModel, input_ids: Tensor) -> dict[str, Any]:
    """The model's keywords. Gemma 3n and 4 look each token up a second time, for every layer."""
    inputs = {"inputs_embeds": model.get_input_embeddings()(input_ids)}
    if hasattr(body_of(model), "embed_tokens_per_layer"):
        inputs["per_layer_inputs"] = body_of(model).get_per_layer_inputs(input_ids)
    return inputs


def let_added_tokens_pass(model: PreTrainedModel, num_pretrained_tokens: int) -> None:
    """That second table has no rows for them, so they take the padding's, as in the stock multimodal classes."""

    def replace_ids(table: nn.Embedding, arguments: tuple[Tensor]) -> Tensor:
        is_added = arguments[0] >= min(table.num_embeddings, num_pretrained_tokens)
        return arguments[0].masked_fill(is_added, table.padding_idx or 0)

    if hasattr(body_of(model), "embed_tokens_per_layer"):
        body_of(model).embed_tokens_per_layer.register_forward_pre_hook(replace_ids)
