"""Loading a pretrained language model into a composed one, whose vocabulary is another size."""

import logging
import re

from torch import Tensor, nn
from transformers import PreTrainedModel

from m4.compat.transformers import is_ignored_on_load
from m4.distributed import zero
from m4.errors import UsageError, some_of
from m4.models.language.decoupled import DecoupledEmbedding, DecoupledLinear
from m4.models.language.vocabulary import extended, mean_row
from m4.models.loading.weights import WeightFiles, load_weights

logger = logging.getLogger(__name__)

# Older files hold these, which models now compute.
_OLD_BUFFER = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|causal_mask)$")


def load_language_model(model: PreTrainedModel, files: WeightFiles) -> set[int]:
    """Returns the ids of the weights that were filled. Spare rows are dropped, and new ones start at the mean."""
    target = getattr(model, "language_model", model)
    weights = target.state_dict(keep_vars=True)
    # For each table of the vocabulary, the added rows that are kept apart from it, if any.
    added_rows: dict[int, Tensor | None] = {}
    for module in _vocabulary_modules(target):
        added = getattr(module, "additional_embedding", getattr(module, "additional_fc", None))
        added_rows |= {id(table): getattr(added, name, None) for name, table in module.named_parameters(recurse=False)}
    filled: set[int] = set()

    def resized(name: str, value: Tensor) -> Tensor:
        if id(weights[name]) not in added_rows:
            return value
        rows, added = zero.full_shape(weights[name])[0], added_rows[id(weights[name])]
        trained = min(rows, len(value), getattr(model.config, "num_pretrained_tokens", rows))
        if added is not None and value.shape[1:] == zero.full_shape(added)[1:]:
            zero.write(added, mean_row(value[:trained]).expand(zero.full_shape(added)))
            filled.add(id(added))
        return value[:rows] if trained == rows else extended(value, trained, rows)

    new = frozenset(name for name in weights if target is model or ".additional_" in name)
    unused: list[str] = []
    loaded = load_weights(target, files, within=("language_model",), optional=new, adapt=resized, unused=unused)
    if unused := [name for name in unused if not _OLD_BUFFER.search(name) and not is_ignored_on_load(target, name)]:
        logger.warning("These weights of %s are not used: %s.", files.origin, some_of(unused))
    if not loaded:
        raise UsageError(f"{type(model).__name__} has no language_model, nor weights named as in {files.origin!r}.")
    return filled | {id(weights[name]) for name in loaded}


def _vocabulary_modules(model: PreTrainedModel) -> list[nn.Module]:
    modules: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, DecoupledEmbedding | DecoupledLinear)
    ]
    try:
        return modules + [module for module in (model.get_input_embeddings(), model.get_output_embeddings()) if module]
    except (NotImplementedError, AttributeError):
        return modules
