"""The stock model that a run starts with, and its encoder."""

from typing import Any

import torch

from m4.checkpoints.checkpoint import Checkpoint
from m4.checkpoints.finding import description_of, find_checkpoint
from m4.config.settings import RunSettings
from m4.errors import UsageError
from m4.families.stock.encoding import StockEncoder
from m4.families.stock.loading import holds_a_stock_model, load_stock, stock_config, stock_skeleton
from m4.families.stock.processor import StockProcessor
from m4.models.language.decoupled import decouple
from m4.models.loading.sources import Source
from m4.models.loading.weights import WeightFiles
from m4.models.parts import parts_of

_SETTINGS = ("freeze_", "chat_template", "backbone_dropout", "video_fps", "max_video_frames")


def stock_source(run: RunSettings, checkpoint: Checkpoint | None = None) -> Source | None:
    """Where the config and the processor are, if the run's model is one of transformers' own."""
    if not run.model.pretrained:
        return None
    source = Source(str(checkpoint.frozen.folder if checkpoint else description_of(run.model.pretrained)))
    if holds_a_stock_model(source, even_importable=run.model.as_stock or source.name != run.model.pretrained):
        return source
    if run.model.as_stock or run.model.processor_params:
        raise UsageError(
            f"as_stock and processor_params are for transformers' models, and {source.name} is loaded as ours."
        )
    return None


def stock_weights(pretrained: str) -> WeightFiles:
    return checkpoint.weights() if (checkpoint := find_checkpoint(pretrained)) else WeightFiles.at(Source(pretrained))


def stock_encoder(run: RunSettings, source: Source) -> StockEncoder:
    return StockEncoder(StockProcessor.for_run(source, run.model, run.model.processor_params), run.data)


def frozen_model(run: RunSettings, source: Source, dtype: torch.dtype, checkpoint: Checkpoint | None) -> Any:
    """With its weights, and with the parts frozen that the run names."""
    config = _config(run, source)
    weights = checkpoint.weights(merge_adapters=False) if checkpoint else stock_weights(str(run.model.pretrained))
    return _frozen(load_stock(source, dtype, weights, config, run.train.attn_implementation), run)


def frozen_skeleton(run: RunSettings, source: Source) -> Any:
    """The same without weights."""
    return _frozen(stock_skeleton(source, _config(run, source), torch.float32, run.train.attn_implementation), run)


def _config(run: RunSettings, source: Source) -> Any:
    settings = run.model
    for name, value in settings.chosen().items():
        if not name.startswith(_SETTINGS) and value != type(settings).model_fields[name].default:
            raise UsageError(
                f"model.{name} is for composed models. Of a stock one, only freezing, LoRA, quantisation, the chat "
                "template, processor_params and the sampling of videos can change."
            )
    return stock_config(source, dropout=settings.backbone_dropout)


def _frozen(model: Any, run: RunSettings) -> Any:
    settings = run.model
    # With no rows added, this only lets the head take the loss a chunk at a time.
    decouple(model, model.get_output_embeddings(), 0)
    frozen = {"language": settings.freeze_text_layers, "vision": settings.freeze_vision_layers}
    frozen |= {"lm_head": settings.freeze_lm_head, "connector": settings.freeze_connector}
    parts = parts_of(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen[parts[name]])
    return model
