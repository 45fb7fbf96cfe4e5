"""Whether a model's head is its embedding. Where the config and the files disagree, the files are right."""

from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedConfig

from m4.models.loading import shards
from m4.models.loading.weights import WeightFiles, converted


def meta_model(auto_class: Any, config: PreTrainedConfig) -> Any:
    """Whole, and with no memory for its weights."""
    with shards.unsharded(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto_class.from_config(deepcopy(config), trust_remote_code=False)


def untie_if_stored_apart(
    auto_class: Any, config: PreTrainedConfig, files: WeightFiles, within: tuple[str, ...] = ()
) -> None:
    """As `from_pretrained` does. Mistral 3's and InternVL's configs tie by default, and their files do not."""
    if not getattr(config, "tie_word_embeddings", False):
        return
    model = meta_model(auto_class, config)
    head: Any = getattr(model.get_output_embeddings(), "weight", None)
    tied = {name: weight for name, weight in model.state_dict(keep_vars=True).items() if weight is head}
    stored = [value for _, value in converted(model, files, tied, within)]
    if not all(torch.equal(stored[0], other) for other in stored[1:]):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
