"""What a way of bringing images to a language model has to offer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from m4.devices import send
from m4.models.config import VLOOMConfig
from m4.models.language.traits import refusing

NO_IMAGE = -1


@dataclass
class ImageFeatures:
    """Encoded images end to end, (vectors, width). Without gradients, each block's keys and values stay here."""

    features: Tensor
    lengths: tuple[int, ...]
    keys_values: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __deepcopy__(self, _: Any) -> "ImageFeatures":
        """Copies of a KV cache share their images, which never change."""
        return self


class Fusion(ABC):
    """It holds no weights. Token ids, masks and image indices are (rows, length), on the host unless said."""

    def __init__(self, config: VLOOMConfig) -> None:
        self.config = config

    def attach(self, language_model: PreTrainedModel, image_width: int) -> nn.ModuleList:
        """Make the modules that run among the language model's layers."""
        return nn.ModuleList()

    def check(self, language_model: PreTrainedModel, image_width: int) -> None:
        """Refuse a language model that cannot take an image this way."""
        ids, device = torch.tensor([[0, self.config.image_token_id, 1]], device="cpu"), language_model.device
        real = torch.ones_like(ids, dtype=torch.bool)
        with torch.device("cpu"):
            places = send(self.places(self.index(ids, real, ~real, None)), device)
        features = torch.linspace(-1, 1, image_width, device=device).to(language_model.dtype).view(1, -1)
        advice = " Use fusion='inline'." if self.config.fusion != "inline" else ""
        with refusing(language_model, f"cannot take images with fusion: {self.config.fusion}", advice):
            inputs = self.join(language_model, ids.to(device), ImageFeatures(features, (1,)), places)
            language_model(**inputs, use_cache=False)
        self.finish(inputs, places, None)

    def logits_to_keep(self, asked: int | Tensor, input_ids: Tensor) -> int | Tensor:
        return asked

    @abstractmethod
    def index(self, input_ids: Tensor, real: Tensor, starts: Tensor, cache: Cache | None) -> Tensor:
        """For each token, the image or the vector that is its own, or `NO_IMAGE`."""

    @abstractmethod
    def continued(self, index: Tensor, input_ids: Tensor, columns: Tensor) -> Tensor:
        """A prompt's index at these columns, which may be those of generated tokens. `input_ids` are on the device."""

    @abstractmethod
    def places(self, index: Tensor) -> Any:
        """The index in the form that `join` can use without asking the device."""

    def hides_image(self, input_ids: Tensor) -> Tensor:
        if self.config.hide_image_after_eos:
            return input_ids == self.config.eos_token_id
        return torch.zeros_like(input_ids, dtype=torch.bool)

    def with_earlier(self, images: ImageFeatures | None, cache: Cache | None) -> ImageFeatures | None:
        """All the images that the index counts."""
        return images

    @abstractmethod
    def join(
        self, language_model: PreTrainedModel, input_ids: Tensor, images: ImageFeatures | None, places: Any
    ) -> dict[str, Any]:
        """The language model's inputs. Everything is on the device."""

    def finish(self, inputs: dict[str, Any], places: Any, cache: Cache | None) -> None:  # noqa: B027
        """After the language model has run on what `join` gave: check that, and note in its cache what came before."""


def numbered(is_image: Tensor) -> Tensor:
    """Count the `<image>` tokens through all rows."""
    return (is_image.flatten().cumsum(0).view_as(is_image) - 1).masked_fill(~is_image, NO_IMAGE)
