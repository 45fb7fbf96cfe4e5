"""A user's connector: built as its constructor says, under every engine, and measured by running it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from m4.code import Code, blamed
from m4.errors import UsageError
from m4.models.config import VLOOMConfig
from m4.models.loading.initialization import built_apart, plainly

KEY = "model.connector"


def build_own_connector(config: VLOOMConfig, out_features: int) -> nn.Module:
    return built_apart(_constructor(config, out_features))


def count_tokens(config: VLOOMConfig, grid: tuple[int, int] | None = None) -> int:
    """How many the connector makes of an image. One of the wrong kind or shape is refused."""
    assert config.vision_tokens and config.vision_width and config.vision_grid
    width = getattr(config.text_config, "word_embed_proj_dim", config.text_config.hidden_size)
    construct, name = _constructor(config, width), config.connector.own_name
    with plainly(0, "connector"):
        with blamed(KEY, f"{name}({config.vision_width}, {width}, **connector_params) failed"):
            connector = construct().eval()
        features = torch.randn(3, grid[0] * grid[1] if grid else config.vision_tokens, config.vision_width)
        with torch.no_grad(), blamed(KEY, f"{name} failed on features of shape {tuple(features.shape)}"):
            output = connected(connector, features, grid)
    return checked_tokens(output, len(features), width, f"{KEY}: {name}")


def merge_factor(config: VLOOMConfig) -> tuple[int, int | None]:
    """For images of any shape: the side of the squares of patches that become one token, or else the fixed count."""
    counts = [count_tokens(config, grid) for grid in ((12, 12), (12, 24), (24, 12))]
    if len(set(counts)) == 1:
        return 1, counts[0]
    for factor in (1, 2, 3, 4, 6):
        if [count * factor**2 for count in counts] == [144, 288, 288]:
            return factor, None
    raise UsageError(
        f"{KEY}: with image_fit: native it must give a fixed number of tokens, or one for each square of patches. "
        f"It gives {counts} for 144, 288 and 288 patches."
    )


def connected(connector: nn.Module, features: Tensor, grid: tuple[int, int] | None) -> Tensor:
    """Run any connector. `grid` is that of images at their own shape, of which it gets the patches alone."""
    if grid is None:
        return connector(features)
    return connector(features[:, -grid[0] * grid[1] :], **{"grid": grid} if _takes_grid(connector) else {})


def checked_tokens(output: Any, images: int, width: int, who: str) -> int:
    shape = tuple(output.shape) if isinstance(output, Tensor) else ()
    if len(shape) != 3 or shape[::2] != (images, width) or not shape[1]:
        found = shape if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UsageError(f"{who} must give the shape ({images}, tokens, {width}) for {images} images, not {found}.")
    return shape[1]


def _constructor(config: VLOOMConfig, out_features: int) -> Callable[[], nn.Module]:
    if not isinstance(config.connector, Code):
        raise UsageError(f"This config names the connector {config.connector}, which needs trust_remote_code=True.")
    kind = config.connector.load(KEY, nn.Module)
    grid = None if config.is_native else (config.vision_grid, config.vision_grid)
    return partial(_construct, kind, config.vision_width, out_features, config.connector_params, grid)


def _construct(kind: Any, in_features: Any, out_features: int, params: dict[str, Any], grid: Any) -> nn.Module:
    if grid is None and _names_grid(kind.__init__):
        raise UsageError(f"{KEY}: with image_fit: native, each image has a grid of its own. Take `grid` in forward.")
    connector = kind(in_features, out_features, **({"grid": grid} if _names_grid(kind.__init__) else {}) | params)
    if grid and (_names_grid(kind.__init__) or _names_grid(kind.forward)):
        connector.register_forward_pre_hook(partial(_on_grid, grid), with_kwargs=True)
    return connector


def _on_grid(grid: tuple[int, int], connector: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One that asks for the grid gets its patches alone, without class and register tokens."""
    told = {"grid": grid} if _names_grid(connector.forward) and len(args) == 1 else {}
    return (args[0][:, -grid[0] * grid[1] :], *args[1:]), told | kwargs


def _takes_grid(module: nn.Module) -> bool:
    """By name, or as a wrapper does that passes its keywords on, such as peft's."""
    if _names_grid(module.forward):
        return True
    passes_on = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())
    return passes_on and any(map(_takes_grid, module.children()))


def _names_grid(function: Any) -> bool:
    return "grid" in inspect.signature(function).parameters
