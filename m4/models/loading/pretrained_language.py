"""Loading a pretrained language model into a composed one, whose vocabulary is another size."""

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from m4.errors import UsageError
from m4.models.config import VLOOMConfig
from m4.models.language.decoupled import DecoupledEmbedding, DecoupledLinear
from m4.models.language.vocabulary import extended, mean_row
from m4.models.loading import shards
from m4.models.loading.tying import untie_if_stored_apart
from m4.models.loading.weights import WeightFiles, load_weights, warn_of_unused

_WITHIN = ("language_model",)


def tie_as_stored(config: PreTrainedConfig, files: WeightFiles) -> None:
    """Unless the user has said whether to tie the head."""
    if isinstance(config, VLOOMConfig) and "tie_word_embeddings" not in config.language_model_params:
        untie_if_stored_apart(AutoModelForCausalLM, config.text_config, files, _WITHIN)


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
        rows, added = shards.full_shape(weights[name])[0], added_rows[id(weights[name])]
        trained = min(rows, len(value), getattr(model.config, "num_pretrained_tokens", rows))
        if added is not None and value.shape[1:] == shards.full_shape(added)[1:]:
            shards.write(added, mean_row(value[:trained]).expand(shards.full_shape(added)))
            filled.add(id(added))
        return value[:rows] if trained == rows else extended(value, trained, rows)

    new = frozenset(name for name in weights if target is model or ".additional_" in name)
    unused: list[str] = []
    loaded = load_weights(target, files, within=_WITHIN, optional=new, adapt=resized, unused=unused)
    warn_of_unused(target, files, unused)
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
