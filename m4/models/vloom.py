"""`VLOOMForCausalLM`: a stock language model that sees images."""

import inspect
import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Cache
from transformers.utils import can_return_tuple

from m4.compat import trl
from m4.compat.transformers import CACHE, CausalOutput
from m4.devices import send
from m4.errors import UsageError
from m4.models import vision
from m4.models.attention import kernel
from m4.models.base import VLOOMPreTrainedModelBase
from m4.models.calling import inherit_keywords
from m4.models.config import VLOOMConfig
from m4.models.connectors.connector import Connector
from m4.models.fusion import FUSIONS
from m4.models.fusion.base import ImageFeatures
from m4.models.generation import ImageGenerationMixin
from m4.models.image_encoding import ImageEncodingMixin
from m4.models.image_inputs import ImageInputs
from m4.models.language.attention import kept_apart, takes_boundaries
from m4.models.language.building import build_language_model
from m4.models.language.loss import Targets, language_loss
from m4.models.language.traits import LanguageTraits, measure_traits, probing
from m4.models.layout import Layout, lay_out
from m4.models.loading import custom_init
from m4.models.loading.resolve import resolve
from m4.models.padded_inputs import drop_implied_masks
from m4.models.uncached_generation import generate_without_cache

logger = logging.getLogger(__name__)


@dataclass
class VLOOMOutput(CausalOutput):
    """`token_losses` has each label's cross-entropy, and zero where it is ignored."""

    token_losses: Tensor | None = None


class VLOOMForCausalLM(VLOOMPreTrainedModelBase, ImageEncodingMixin, ImageGenerationMixin):
    input_modalities: ClassVar = ("image", "video", "text")
    accepts_loss_kwargs = True
    _passes_images_on = True
    _no_split_modules: ClassVar = ["GatedCrossAttention", "Connector", "DecoupledEmbedding", "DecoupledLinear"]

    def __init__(self, config: VLOOMConfig, vision_model: nn.Module | None = None) -> None:
        resolve(config)
        super().__init__(config)
        assert config.num_pretrained_tokens
        if vision_model is None:
            vision_model = vision.build_encoder(config.vision_config, torch.get_default_dtype())
        self.vision_model = vision_model
        self.language_model = build_language_model(config.text_config, config.num_pretrained_tokens)
        width = self.get_input_embeddings().embedding_dim
        self.connector = self.build_connector(width)
        self._image_width = self.connector.out_features if isinstance(self.connector, Connector) else width
        self.fusion = FUSIONS[config.fusion](config)
        self.cross_attention = self.fusion.attach(self.language_model, self._image_width)
        self.post_init()
        self.apply_freezing()
        custom_init.initialize_stock_parts(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if forward := vars(cls).get("forward"):
            # Generation with a cache encodes the images ahead of `forward`, which must then pass them on unseen.
            named = inspect.signature(forward).parameters
            inherit_keywords(forward, super(cls, cls).forward)
            cls._passes_images_on &= "image_features" in inspect.signature(forward).parameters and (
                "pixel_values" not in named or "image_features" in named
            )

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("Use m4.smart_tokenizer_and_embedding_resize, which keeps the pretrained rows apart.")

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if self._passes_images_on and self.cache_is_sound:
            return super().generate(*args, **kwargs)
        return generate_without_cache(self, *args, **kwargs)

    @property
    def base_model(self) -> Any:
        return partial(trl.run_without_head, self) if trl.is_in_trl(self) else self

    def get_output_embeddings(self) -> Any:
        head = super().get_output_embeddings()
        return trl.WholeHead(head, self.config.num_tokens) if trl.is_in_trl(self) else head

    @cached_property
    def traits(self) -> LanguageTraits:
        return measure_traits(self.language_model)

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
        image_features: ImageFeatures | None = None,
        image_index: Tensor | None = None,
        layout: Layout | None = None,
        past_key_values: Cache | None = None,
        return_logits: bool | None = None,
        image_grids: Any = None,
        frame_times: Any = None,
        **kwargs: Any,
    ) -> VLOOMOutput:
        """`pixel_values` are the batch's images in the order of their `<image>` tokens, without padding.

        Position ids that restart mark the documents packed into a row. The loss is the sum over labels, times their
        `loss_weights`, divided by `num_items_in_batch` (default: their number). `vision_features`, the encoder's
        outputs, may stand in for `pixel_values`. `layout` is the collator's, and is worked out here if it is not
        given. `image_features` and `image_index` are `generate`'s. With labels there are logits only if `return_logits`
        says so, or by default in evaluation without gradients. `image_grids` and `frame_times` are the processor's.
        """
        cache = past_key_values if cache is None else cache
        drop_implied_masks(kwargs)
        kernel.check(input_ids.device)
        if return_logits is None:
            return_logits = layout is None and not self.training and not torch.is_grad_enabled()
        if layout is None:
            layout = self._lay_out(input_ids, attention_mask, position_ids, labels, cache, image_index)
        if image_index is None:
            pixel_values = self._unpadded(pixel_values, input_ids, layout.real)
            given = pixel_values if vision_features is None else vision_features
            image_inputs = ImageInputs(
                self.config, given, image_grids, frame_times, are_features=vision_features is not None
            )
            image_features = self._encode(image_inputs, layout.image_tokens, cache)

        inputs = self.fusion.join(self.language_model, input_ids, image_features, layout.places)
        if labels is not None and use_cache is None:
            use_cache = False
        inputs |= {"attention_mask": attention_mask, "position_ids": layout.position_ids, "use_cache": use_cache}
        inputs |= kwargs if cache is None else kwargs | {CACHE: cache}

        with self._attention(layout, inputs, for_loss=labels is not None) as keywords:
            if labels is None:
                kept = self.fusion.logits_to_keep(logits_to_keep, input_ids)
                output = self.language_model(**inputs | keywords, logits_to_keep=kept)
                result = {"logits": output.logits}
            else:
                assert layout.learned is not None and layout.predicting is not None
                targets = Targets(
                    labels,
                    layout.learned,
                    layout.predicting,
                    loss_weights,
                    num_items_in_batch,
                    self.config.num_tokens,
                    z_loss,
                )
                output, result = language_loss(
                    self.language_model,
                    inputs | keywords,
                    targets,
                    None if return_logits else self.traits.logit_transform,
                )
                if return_logits:
                    result["logits"] = output.logits
            if "logits" in result:
                result["logits"][..., self.config.num_tokens :] = torch.finfo(output.logits.dtype).min
        self.fusion.finish(inputs, layout.places, output.get(CACHE))
        return VLOOMOutput(**result, **{name: output.get(name) for name in (CACHE, "hidden_states", "attentions")})

    def hides_image(self, input_ids: Tensor) -> Tensor:
        """Tokens after which the latest image is out of sight."""
        return self.fusion.hides_image(input_ids)

    def _lay_out(
        self,
        input_ids: Tensor,
        attention_mask: Any,
        position_ids: Tensor | None,
        labels: Tensor | None,
        cache: Cache | None,
        image_index: Tensor | None,
    ) -> Layout:
        if image_index is not None and position_ids is not None and labels is None:
            # A step of generation, whose prompt was looked at when it began.
            return send(Layout(self.fusion.places(image_index.cpu()), position_ids=position_ids), input_ids.device)
        found = lay_out(self.fusion, input_ids, attention_mask, position_ids, labels, cache, image_index)
        return send(found, input_ids.device)

    def _attention(
        self, layout: Layout, inputs: dict[str, Any], for_loss: bool
    ) -> AbstractContextManager[dict[str, Any]]:
        """Packed rows must go by their boundaries. For a loss other rows do too, which spares them a mask."""
        text = self.config.text_config
        if layout.documents is None or layout.real is None:
            return nullcontext({})
        if layout.packed:
            self._check_packing(inputs.get(CACHE), layout.real.shape[1])
        elif (
            not for_loss
            or inputs["use_cache"]
            or inputs.get("output_attentions")
            or not (self.traits.attends_by_document and takes_boundaries(text))
        ):
            return nullcontext({})
        return kept_apart(text, layout.documents, layout.real)

    def _check_packing(self, cache: Cache | None, length: int) -> None:
        family, longest = self.config.text_config.model_type, self.traits.longest_packed_row
        if cache is not None:
            raise UsageError("Packed rows (position ids that restart) cannot be run with a cache.")
        if not self.traits.isolates_documents:
            raise UsageError(f"{family} models let packed documents see each other. Give each document its own row.")
        if length > longest:
            raise UsageError(
                f"{family} models count from the row's start, so a packed row holds {longest} tokens at most."
            )

    def weights_are_ready(self) -> None:
        """Try the language model now, while every rank is here, and refuse one that cannot work."""
        self.traits = measure_traits(self.language_model)
        self.measure_connector()
        with probing(self):
            kernel.check(self.device)
            self.fusion.check(self.language_model, self._image_width)
        if not self.config.freeze_lm_head and self.get_output_embeddings().partially_freeze:
            logger.warning("freeze_lm_head is off, but the head is tied to the frozen embedding and stays frozen.")


AutoModelForImageTextToText.register(VLOOMConfig, VLOOMForCausalLM)
# TRL loads its reference model through this one.
AutoModelForCausalLM.register(VLOOMConfig, VLOOMForCausalLM)
