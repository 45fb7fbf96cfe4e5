"""Generation for any architecture that gives logits: the whole text goes through it again for each new token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from m4.errors import UsageError
from m4.models.calling import call
from m4.models.image_inputs import ImageInputs


@torch.no_grad()
def generate_without_cache(
    model: Any,
    inputs: Tensor | None = None,
    *,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    pixel_values: Tensor | None = None,
    image_grids: Any = None,
    frame_times: Any = None,
    **options: Any,
) -> Any:
    """Prompts go one at a time and without padding, which asks the least of the model."""
    ids = inputs if input_ids is None else input_ids
    if ids is None:
        raise UsageError("generate needs input_ids. Make them with VLOOMProcessor.")
    if len(ids) > 1 and options.get("return_dict_in_generate"):
        raise UsageError(f"{type(model).__name__} can use return_dict_in_generate for one prompt only.")
    real = torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    given = ImageInputs(
        model.config, None if pixel_values is None else pixel_values.to(ids.device), image_grids, frame_times
    )
    images = given.by_row(((ids == model.config.image_token_id) & real).sum(1).tolist())
    outputs = []
    for row, kept, own in zip(ids, real, images, strict=True):
        reader = _Uncached(model, own)
        output = reader.generate(
            row[kept][None], attention_mask=kept[kept][None].long(), **options | {"use_cache": False}
        )
        if not isinstance(output, Tensor):
            return output
        outputs.append(torch.cat([row.expand(len(output), -1), output[:, int(kept.sum()) :]], dim=1))
    width, padding = max(output.shape[1] for output in outputs), model.generation_config.pad_token_id
    return torch.cat([F.pad(output, (0, width - output.shape[1]), value=padding) for output in outputs])


class _Uncached(PreTrainedModel, GenerationMixin):
    """One prompt's images and the model, in the form that transformers' loop takes."""

    def __init__(self, model: Any, images: dict[str, Any]) -> None:
        super().__init__(PreTrainedConfig(vocab_size=model.config.num_tokens))
        self.inner, self.images, self.generation_config = model, images, model.generation_config

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> CausalLMOutputWithPast:
        config = self.inner.config
        inputs = {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids),
            **{name: _repeated(values, len(input_ids)) for name, values in self.images.items()},
            "logits_to_keep": 1,
        }
        logits = call(self.inner, inputs).get("logits")
        if logits is None:
            raise UsageError(f"model.architecture: without labels, {type(self.inner).__name__} must return `logits`.")
        logits = logits[:, -1:, : config.num_tokens].clone()
        # It would stand for an image that is not there.
        logits[..., config.image_token_id] = -torch.inf
        return CausalLMOutputWithPast(logits=logits)


def _repeated(values: Any, beams: int) -> Any:
    return torch.cat([values] * beams) if isinstance(values, Tensor) else values * beams
