"""Image tokens among the text's, as in LLaVA and Idefics3."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedModel

from m4.models.fusion.base import NO_IMAGE, Fusion, ImageFeatures, numbered
from m4.models.language.embedding import embedded


@dataclass
class Slots:
    """The `<image>` tokens, counted through all rows, and which of all images' vectors replaces each."""

    tokens: Tensor
    vectors: Tensor


class InlineFusion(Fusion):
    def index(self, input_ids: Tensor, real: Tensor, starts: Tensor, cache: Cache | None) -> Tensor:
        return numbered((input_ids == self.config.image_token_id) & real)

    def continued(self, index: Tensor, input_ids: Tensor, columns: Tensor) -> Tensor:
        length = index.shape[1]
        return index[:, columns.clamp(max=length - 1)].masked_fill(columns >= length, NO_IMAGE)

    def places(self, index: Tensor) -> Slots:
        tokens = (index.flatten() != NO_IMAGE).nonzero()[:, 0]
        return Slots(tokens, index.flatten()[tokens])

    def join(
        self, language_model: PreTrainedModel, input_ids: Tensor, images: ImageFeatures | None, places: Slots
    ) -> dict[str, Any]:
        inputs = embedded(language_model, input_ids)
        embeddings = inputs["inputs_embeds"]
        if images:
            vectors = images.features.to(embeddings).index_select(0, places.vectors.to(embeddings.device))
            embeddings = (
                embeddings.flatten(0, 1).index_copy(0, places.tokens.to(embeddings.device), vectors).view_as(embeddings)
            )
        return inputs | {"inputs_embeds": embeddings}
