"""The initial values of a user's architecture, as its own constructor sets them.

The real model is built without initialising anything, and perhaps sharded, so a second one is built plainly, with its
backbones on the meta device.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from m4.compat.transformers import constructed_in
from m4.errors import UsageError, some_of
from m4.models import vision
from m4.models.language.building import language_classes
from m4.models.loading import initialization
from m4.models.parts import connector_names

# In the config that the twin's constructor is given.
_SEED = "_vloom_twin_seed"


def is_twin(model: PreTrainedModel) -> bool:
    return hasattr(model.config, _SEED)


def initialize_stock_parts(model: PreTrainedModel) -> None:
    """In the twin, give what is built so far the values that it has in the stock model."""
    if is_twin(model):
        initialization.initialize(model, getattr(model.config, _SEED), connector_names(model).__contains__)


def initialize_named(model: PreTrainedModel, names: Collection[str], seed: int) -> None:
    """Give these parameters and buffers their initial values, in any model."""
    own = set(names) & connector_names(model) if getattr(model.config, "architecture", None) else set()
    initialization.initialize(model, seed, (set(names) - own).__contains__)
    if own:
        _initialize_as_constructed(model, own, seed)


def _initialize_as_constructed(model: PreTrainedModel, names: set[str], seed: int) -> None:
    config = deepcopy(model.config)
    config.update({_SEED: seed})
    # As everywhere in transformers, a class's own _init_weights has the last word.
    hooked = not type(model)._init_weights.__module__.startswith("m4.")
    with initialization.plainly(seed, "architecture"), _as_twin(config.text_config):
        with torch.device("meta"):
            encoder = vision.build_encoder(config.vision_config, torch.float32)
        twin = type(model)(config, vision_model=encoder)
        initialization.initialize(twin, seed, (connector_names(twin) if hooked else _unset(twin)).__contains__)
    if unset := _unset(twin) & names:
        raise UsageError(f"model.architecture: {type(model).__name__} gives {some_of(unset)} no initial value.")
    initialization.copy_all(twin, model, names.__contains__)


def _unset(model: PreTrainedModel) -> set[str]:
    return {name for name, weight in model.named_parameters() if not weight.is_meta and weight.isnan().any()}


@contextmanager
def _as_twin(text_config: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(constructed_in(language_classes(text_config), partial(torch.device, "meta")))
        # In this mode torch.empty gives NaNs, which show what nobody initialises.
        before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, before[0], warn_only=before[1])
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield
