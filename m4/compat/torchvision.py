"""torchvision 0.26 and later."""

import torchvision
from torch import Tensor
from torch.torch_version import TorchVersion
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import pil_to_tensor, resize, to_pil_image

HAS_LANCZOS = TorchVersion(torchvision.__version__) >= "0.27"


def resize_tensor(image: Tensor, size: list[int], interpolation: InterpolationMode) -> Tensor:
    if interpolation == InterpolationMode.LANCZOS and not HAS_LANCZOS:
        return pil_to_tensor(resize(to_pil_image(image), size, interpolation))
    return resize(image, size, interpolation)
