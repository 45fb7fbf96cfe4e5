"""An architecture of your own: a few learned queries read the image, and an auxiliary loss keeps them apart.

vloom train configs/starter.yaml model.architecture=examples/own_architecture.py:QueryModel
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from m4 import VLOOMConfig, VLOOMPreTrainedModelBase


class QueryModel(VLOOMPreTrainedModelBase):
    def __init__(self, config: VLOOMConfig, vision_model: nn.Module | None = None) -> None:
        super().__init__(config)
        self.vision_model = vision_model
        self.language_model = AutoModelForCausalLM.from_config(config.text_config)
        # The processor writes this many <image> tokens for each image.
        config.image_seq_len = config.architecture_params.get("queries", 4)
        self.queries = nn.Linear(config.vision_width, config.image_seq_len)
        self.project = nn.Linear(config.vision_width, self.get_input_embeddings().embedding_dim)
        self.post_init()

    def forward(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
    ) -> Any:
        embeddings, overlap = self.get_input_embeddings()(input_ids), 0.0
        if pixel_values is not None:
            patches = self.encoder_features(pixel_values)
            attention = self.queries(patches).mT.softmax(-1)
            vectors = self.project(attention @ patches).to(embeddings.dtype)
            embeddings = embeddings.masked_scatter((input_ids == self.config.image_token_id)[..., None], vectors)
            directions = F.normalize(attention.float(), dim=-1)
            overlap = torch.triu(directions @ directions.mT, diagonal=1).mean()

        output = self.language_model(inputs_embeds=embeddings, labels=labels, **kwargs)
        if labels is not None:
            output.loss = output.loss + self.config.architecture_params.get("overlap_weight", 0.1) * overlap
            # Any other single number in the output goes into the metrics.
            output["overlap"] = overlap
        return output
