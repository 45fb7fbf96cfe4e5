"""The arithmetic that a composed model's step needs."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from m4.distributed import zero
from m4.models.fusion.blocks import gated_blocks
from m4.models.fusion.connector import Connector
from m4.models.fusion.perceiver import PerceiverLayer
from m4.models.parts import encoder_of, language_model_of, trains


class FlopCounter:
    """The products with weights that a step cannot avoid. Attention's own, and any recomputing, are not counted."""

    def __init__(self, model: Any) -> None:
        config, text, language = model.config, model.config.text_config, language_model_of(model)
        head, blocks = model.get_output_embeddings() or nn.Module(), nn.ModuleList(gated_blocks(model))
        active = getattr(text, "num_experts_per_tok", None)
        experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
        body = [part for part in language.modules() if not isinstance(part, nn.Embedding)]
        body = [part for part in body if part not in set(head.modules())]
        keys_values = _keys_and_values(blocks)
        self.per_learned_token = _cost(head)
        self.per_token = _cost(blocks) - keys_values
        self.per_token += sum(_cost(part, False, active / experts if active and experts else 1) for part in body)

        # Of a user's parts, only a connector is counted, and as if every patch went through all of it.
        connector = getattr(model, "connector", nn.Module())
        tokens = config.vision_tokens // config.pixel_shuffle_factor**2
        latents = config.resampler_n_latents if isinstance(connector, Connector) and config.use_resampler else tokens
        reading = _keys_and_values(layer for layer in connector.modules() if isinstance(layer, PerceiverLayer))
        self.per_picture = latents * (_cost(connector) + keys_values) + tokens * reading
        encoder = encoder_of(model)
        self.per_encoding = config.vision_tokens * _cost(encoder) / (1 if trains(encoder) else 2)

    def count(self, tokens: int, learned_tokens: int, pictures: float, encoded: float) -> float:
        text = tokens * self.per_token + learned_tokens * self.per_learned_token
        return text + pictures * self.per_picture + encoded * self.per_encoding


def _keys_and_values(layers: Iterable[Any]) -> float:
    return sum(_cost(layer.k_proj) + _cost(layer.v_proj) for layer in layers)


def _cost(module: nn.Module, recurse: bool = True, share_of_experts: float = 1) -> float:
    """For one token: forward and backward, and the weight's own gradient if it trains."""
    shapes = ((zero.full_shape(weight), weight.requires_grad) for weight in module.parameters(recurse))
    return sum(
        shape.numel() * (6 if trains else 4) * (share_of_experts if len(shape) == 3 else 1)
        for shape, trains in shapes
        if len(shape) > 1
    )


class StockFlops:
    """The same for a stock model, whose encoder is taken to run wholly on what its first layer gets."""

    def __init__(self, model: Any) -> None:
        encoder, language = encoder_of(model), language_model_of(model)
        self._per_token = sum(_cost(part, False) for part in language.modules() if not isinstance(part, nn.Embedding))
        self._per_learned_token = _cost(model.get_output_embeddings())
        self._per_patch, self._patches = _cost(encoder) / (1 if trains(encoder) else 2), 0
        in_layers = (layer for name, layer in encoder.named_modules() if type(layer) is nn.Linear and ".0." in name)
        if layer := next(in_layers, None):
            layer.register_forward_pre_hook(self._note)

    def count(self, tokens: int, learned_tokens: int) -> float:
        patches, self._patches = self._patches, 0
        return tokens * self._per_token + learned_tokens * self._per_learned_token + patches * self._per_patch

    def _note(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._patches += inputs[0].shape[:-1].numel() * layer.training
