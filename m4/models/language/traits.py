"""How a language model behaves, found by running it: its class name says too little."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from m4.distributed import zero
from m4.errors import UsageError, first_line
from m4.models.language.attention import BY_DOCUMENT


@dataclass(frozen=True)
class LogitTransform:
    """What follows the head: `cap * tanh(scale * x / cap)`, or `scale * x` without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


@dataclass(frozen=True)
class LanguageTraits:
    # Position ids that restart keep the documents of a row apart.
    isolates_documents: bool
    # None unless the logits are this transform of the head applied to the decoder's output.
    logit_transform: LogitTransform | None
    # Attention in a packed row costs what its documents would cost apart.
    attends_by_document: bool = False


def measure_traits(model: PreTrainedModel) -> LanguageTraits:
    """Runs the model on a few tokens, and switches it to attention by document where that gives the same.

    When it is sharded every rank must call this.
    """
    size = model.get_input_embeddings().num_embeddings
    ids = (torch.arange(9, device=_device(model)) * 7 + 5).remainder(size).unsqueeze(0)
    try:
        with probing(model):
            isolates = _isolates_documents(model, ids)
            by_document = isolates and _switch_to_attention_by_document(model, ids)
            return LanguageTraits(isolates, _logit_transform(model, ids[:, :2]), by_document)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise UsageError(f"{model.config.model_type} models cannot be composed: {first_line(error)}") from error


@contextmanager
def probing(model: PreTrainedModel) -> Iterator[None]:
    config = model.config.get_text_config()
    attention = config._attn_implementation
    # Flash attention cannot run until the model has moved to its GPU.
    stands_in = "flash" in attention and _device(model).type == "cpu"
    if stands_in:
        config._attn_implementation = "eager"
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), zero.runnable(model):
            yield
    finally:
        if stands_in:
            config._attn_implementation = attention
        for module, mode in modes.items():
            module.training = mode


def _device(model: PreTrainedModel) -> torch.device:
    return model.get_input_embeddings().weight.device


def _isolates_documents(model: PreTrainedModel, ids: Tensor) -> bool:
    # Two rows differ in their first document. How much does the second one notice?
    rows = [model.get_input_embeddings()(row) for row in (ids[:, [0, 1, 2, 6, 7, 8]], ids[:, 3:])]

    def influence(positions: list[int]) -> float:
        options = {"position_ids": ids.new_tensor([positions]), "use_cache": False}
        first, second = (model(inputs_embeds=row, **options).logits[0, 3:].float() for row in rows)
        return float((first - second).abs().max())

    # A mixture of experts batches tokens differently in the two rows, so rounding may differ.
    return influence([0, 1, 2, 0, 1, 2]) < 1e-3 * influence([0, 1, 2, 3, 4, 5])


def _switch_to_attention_by_document(model: PreTrainedModel, ids: Tensor) -> bool:
    stock = model.config._attn_implementation
    if stock not in BY_DOCUMENT or not model._supports_attention_backend:
        # Flash and flex attention skip what lies between documents by themselves.
        return stock in BY_DOCUMENT.values() or "flash" in stock or "flex" in stock
    inputs = {"input_ids": ids, "position_ids": ids.new_tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), "use_cache": False}
    expected = model(**inputs).logits
    model.config._attn_implementation = BY_DOCUMENT[stock]
    with suppress(AttributeError, TypeError):
        if torch.allclose(model(**inputs).logits, expected, atol=1e-5):
            return True
    # Its code needs the mask as a tensor.
    model.config._attn_implementation = stock
    return False


def _logit_transform(model: PreTrainedModel, ids: Tensor) -> LogitTransform | None:
    """Make the head put out known values, and see what the model turns them into."""
    known = torch.tensor([2.0**-20, 2.0**60, -40.0, -1.5, 0.25, 3.0, 25.0], device=ids.device)
    head_inputs = []

    def replace_output(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        head_inputs.append(inputs[0])
        replaced = torch.zeros_like(output, dtype=torch.float32)
        replaced[..., : len(known)] = known
        return replaced

    with model.get_output_embeddings().register_forward_hook(replace_output):
        seen = model(input_ids=ids, use_cache=False).logits[0, 0, : len(known)].float()
    scale = float(seen[0] / known[0])
    saturated = float(seen[1] / known[1]) < scale / 2
    transform = LogitTransform(
        1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, float(seen[1]) if saturated else None
    )
    if model.base_model is model or not torch.allclose(transform(known), seen, rtol=1e-5):
        return None
    hidden = model.base_model(input_ids=ids, use_cache=False)[0]
    reads_decoder = hidden.shape == head_inputs[0].shape and torch.allclose(hidden.float(), head_inputs[0].float())
    return transform if reads_decoder else None
