"""`VLOOMForCausalLM`: a stock language model that sees pictures."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, Cache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from m4.distributed import ranks, zero
from m4.errors import UsageError
from m4.models import layout, vision
from m4.models.base import VLOOMPreTrainedModelBase
from m4.models.config import VLOOMConfig
from m4.models.fusion.blocks import KEYWORD, Pictures, Tiles, View, attach_blocks
from m4.models.fusion.connector import Connector
from m4.models.generation import PictureGenerationMixin, recall_pictures, remember_pictures
from m4.models.language.building import build_language_model, decoder_layers
from m4.models.language.decoupled import check_token_ids
from m4.models.language.traits import LanguageTraits, LogitTransform, measure_traits, probing
from m4.models.loading.resolve import resolve
from m4.models.loss import IGNORE_INDEX, Objective

logger = logging.getLogger(__name__)


@dataclass
class VLOOMOutput(CausalLMOutputWithPast):
    """With labels there are no logits; `token_losses` has each label's cross-entropy, and zero where it is ignored."""

    token_losses: Tensor | None = None


class VLOOMForCausalLM(VLOOMPreTrainedModelBase, PictureGenerationMixin):
    input_modalities: ClassVar = ("image", "text")
    accepts_loss_kwargs = True
    _no_split_modules: ClassVar = ["GatedCrossAttention", "Connector", "DecoupledEmbedding", "DecoupledLinear"]

    def __init__(self, config: VLOOMConfig, vision_model: nn.Module | None = None) -> None:
        resolve(config)
        super().__init__(config)
        assert config.num_pretrained_tokens
        if vision_model is None:
            vision_model = vision.build_encoder(config.vision_config, torch.get_default_dtype())
        self.vision_model = vision_model
        self.language_model = build_language_model(config.text_config, config.num_pretrained_tokens)
        self.connector = Connector(config, self.get_input_embeddings().embedding_dim)
        self.cross_attention = nn.ModuleList()
        if config.fusion == "cross_attention":
            layers = decoder_layers(self.language_model)
            self.cross_attention = attach_blocks(config, self.connector.out_features, layers)
        self.post_init()
        self.apply_freezing()

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("Use m4.smart_tokenizer_and_embedding_resize, which keeps the pretrained rows apart.")

    def apply_freezing(self) -> None:
        config, embedding, head = self.config, self.get_input_embeddings(), self.get_output_embeddings()
        self.vision_model.requires_grad_(not config.freeze_vision_layers)
        self.language_model.requires_grad_(not config.freeze_text_layers)
        self.connector.requires_grad_(not config.freeze_connector)
        self.cross_attention.requires_grad_(not config.freeze_connector)
        head.freeze_pretrained(config.freeze_text_layers if head.weight is embedding.weight else config.freeze_lm_head)
        embedding.freeze_pretrained(config.freeze_text_layers)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self._encoder_trains():
            self.vision_model.eval()
        # Batch statistics would tie a picture's features to whatever shares its micro-batch.
        for module in self.vision_model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    @cached_property
    def traits(self) -> LanguageTraits:
        return measure_traits(self.language_model)

    def encode_images(self, pixel_values: Tensor) -> Tensor:
        """(pictures, 3, size, size) to the (pictures, tokens, width) that the language model meets."""
        size = self.config.image_settings["size"]
        if pixel_values.shape[1:] != (3, size, size):
            raise UsageError(f"pixel_values must be (pictures, 3, {size}, {size}), not {tuple(pixel_values.shape)}.")
        with torch.set_grad_enabled(torch.is_grad_enabled() and (self._encoder_trains() or pixel_values.requires_grad)):
            tokens = vision.encode(self.vision_model, self.config.vision_config, pixel_values)
        return self.connector(tokens)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        loss_weights: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
        z_loss: float = 0.0,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        vision_features: Tensor | None = None,
        pictures: Pictures | None = None,
        picture_index: Tensor | None = None,
        **kwargs: Any,
    ) -> VLOOMOutput:
        """`pixel_values` are the batch's pictures in the order of their `<image>` tokens, without padding.

        Position ids that restart mark the documents packed into a row. The loss is the sum over labels, times their
        `loss_weights`, divided by `num_items_in_batch` (default: their number). `vision_features`, the
        encoder's outputs, may stand in for `pixel_values`. `pictures` and `picture_index` are `generate`'s.
        """
        check_token_ids(input_ids, self.config.text_config.vocab_size)
        cache = kwargs.pop("past_key_values", cache)
        layout.drop_implied_masks(kwargs)
        length = input_ids.shape[1]
        real = torch.ones_like(input_ids, dtype=torch.bool)
        if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            real = attention_mask[:, -length:].bool()
            if position_ids is None:
                position_ids = layout.positions_from_mask(attention_mask)[:, -length:]
        starts = layout.document_starts(input_ids, position_ids, real)
        if picture_index is None and position_ids is not None and layout.is_packed(position_ids, real):
            self._check_packing(cache, len(input_ids))
            # transformers keeps documents apart only without a mask and a cache. Each pad becomes a document.
            attention_mask, use_cache, position_ids = None, False, position_ids * real
        if labels is not None and use_cache is None:
            use_cache = False

        if picture_index is None:
            pictures, picture_index = self.place_pictures(input_ids, pixel_values, real, starts, cache, vision_features)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "use_cache": use_cache, **kwargs}
        inputs |= self._fused_inputs(input_ids, pictures, picture_index)
        if cache is not None:
            inputs["cache"] = cache

        if labels is None:
            output = self.language_model(**inputs, logits_to_keep=logits_to_keep)
            output.logits[..., self.config.num_tokens :] = torch.finfo(output.logits.dtype).min
            result = {"logits": output.logits}
        else:
            learned = (labels != IGNORE_INDEX) & real & ~starts
            output, result = self._loss(inputs, labels, learned, loss_weights, num_items_in_batch, z_loss)
        if KEYWORD in inputs:
            self._check_delivery(inputs[KEYWORD])
            last_seen = picture_index[:, -1].masked_fill(self.hides_picture(input_ids[:, -1]), layout.NO_PICTURE)
            remember_pictures(output.get("cache"), pictures, last_seen)
        return VLOOMOutput(**result, **{name: output.get(name) for name in ("cache", "hidden_states", "attentions")})

    def place_pictures(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None,
        real: Tensor,
        starts: Tensor,
        cache: Cache | None = None,
        vision_features: Tensor | None = None,
    ) -> tuple[Pictures | None, Tensor]:
        """Encode the pictures, and say for each token which picture it sees, or which vector replaces it."""
        is_image = (input_ids == self.config.image_token_id) & real
        if pixel_values is not None and pixel_values.ndim == 5:
            pixel_values = layout.without_padding_pictures(pixel_values, is_image, self.config.image_seq_len)
        count = next((len(given) for given in (vision_features, pixel_values) if given is not None), 0)
        layout.check_picture_count(is_image, count, self.config.image_seq_len)
        if not count and (zero.has_shards(self.vision_model) or (self.training and ranks.world_size() > 1)):
            # Ranks must make the same calls and get the same gradients. No token sees this picture.
            size = self.config.image_settings["size"]
            pixel_values, count = torch.zeros(1, 3, size, size, device=input_ids.device), 1
        pictures = None
        if vision_features is not None and len(vision_features):
            pictures = Pictures(self.connector(vision_features))
        elif pixel_values is not None and count:
            pictures = Pictures(self.encode_images(pixel_values))
        if self.config.fusion == "inline":
            return pictures, layout.inline_slots(is_image)

        # A gap in the mask ends nothing, but a restart of the positions does.
        forgets = starts & F.pad(real[:, :-1], (1, 0)) & real
        forgets |= F.pad(self.hides_picture(input_ids)[:, :-1], (1, 0))
        earlier, last_seen = recall_pictures(cache, len(input_ids))
        offset = len(earlier.features) if earlier else 0
        if earlier:
            pictures = Pictures(torch.cat([earlier.features, pictures.features])) if pictures else earlier
        return pictures, layout.latest_picture(is_image, forgets, last_seen, offset)

    def hides_picture(self, input_ids: Tensor) -> Tensor:
        """Tokens after which the latest picture is out of sight."""
        if self.config.hide_image_after_eos:
            return input_ids == self.config.eos_token_id
        return torch.zeros_like(input_ids, dtype=torch.bool)

    def _fused_inputs(self, input_ids: Tensor, pictures: Pictures | None, index: Tensor) -> dict[str, Any]:
        if self.config.fusion == "cross_attention":
            return {"input_ids": input_ids, KEYWORD: View(pictures, Tiles(index) if pictures else None)}
        embeddings = self.get_input_embeddings()(input_ids)
        if pictures:
            vectors = F.embedding(index.clamp(min=0), pictures.features.flatten(0, 1).to(embeddings))
            embeddings = torch.where((index >= 0).unsqueeze(-1), vectors, embeddings)
        return {"inputs_embeds": embeddings}

    def _loss(
        self,
        inputs: dict[str, Any],
        labels: Tensor,
        learned: Tensor,
        weights: Tensor | None,
        denominator: Tensor | float | None,
        z_loss: float,
    ) -> tuple[Any, dict[str, Tensor]]:
        rows, columns = learned.nonzero(as_tuple=True)
        targets = labels[rows, columns]
        check_token_ids(targets, self.config.num_tokens, "Label")
        weights = torch.ones_like(targets) if weights is None else weights[rows, columns]
        transform = self.traits.logit_transform
        objective = Objective(targets, weights.float(), self.config.num_tokens, z_loss, transform or LogitTransform())
        balances_experts = getattr(self.config.text_config, "output_router_logits", False)
        # Each label is predicted from the position before it.
        if transform is None:
            output = self.language_model(**inputs)
            total, losses = objective.of_logits(output.logits[rows, columns - 1])
        else:
            if balances_experts:
                output = self.language_model(**inputs | {"logits_to_keep": 1, "output_hidden_states": True})
                hidden = output.hidden_states[-1]
            else:
                output = self.language_model.base_model(**inputs)
                hidden = output[0]
            total, losses = self.get_output_embeddings()(hidden[rows, columns - 1], objective)
        if balances_experts:
            total = total + self.config.text_config.router_aux_loss_coef * output.aux_loss * len(targets)
        token_losses = losses.new_zeros(labels.shape).index_put_((rows, columns), losses)
        loss = total / torch.as_tensor(len(targets) if denominator is None else denominator).clamp(min=1)
        return output, {"loss": loss, "token_losses": token_losses}

    def _encoder_trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.vision_model.parameters())

    def _check_packing(self, cache: Cache | None, rows: int) -> None:
        if rows > 1 and "flash" in self.config.text_config._attn_implementation:
            raise UsageError("Flash attention keeps packed documents apart only in a batch of one row. Join the rows.")
        if cache is not None:
            raise UsageError("Packed rows (position ids that restart) cannot be run with a cache.")
        if not self.traits.isolates_documents:
            family = self.config.text_config.model_type
            raise UsageError(f"{family} models let packed documents see each other. Give each document its own row.")

    def _check_delivery(self, view: View) -> None:
        if view.blocks_run != len(self.cross_attention):
            raise UsageError(
                f"{self.config.text_config.model_type} models do not pass keywords on to their layers, so "
                "cross-attention would never see a picture. Use fusion='inline'."
            )

    def weights_are_ready(self) -> None:
        """Try the language model now, while every rank is here, and refuse one that cannot work."""
        self.traits = measure_traits(self.language_model)
        if self.config.fusion == "cross_attention":
            view, ids = View(None, None), torch.zeros(1, 2, dtype=torch.long, device=self.device)
            with probing(self):
                self.language_model(input_ids=ids, use_cache=False, **{KEYWORD: view})
            self._check_delivery(view)
        if not self.config.freeze_lm_head and self.get_output_embeddings().partially_freeze:
            logger.warning("freeze_lm_head is off, but the head is tied to the frozen embedding and stays frozen.")


AutoModelForImageTextToText.register(VLOOMConfig, VLOOMForCausalLM)
