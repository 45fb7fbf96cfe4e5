"""The family of models that are composed from a language model and a vision encoder."""

import logging
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from m4.data.collate import Batch, Collator
from m4.data.document import Document
from m4.data.encoding import DocumentEncoder
from m4.data.padding import padded_length
from m4.data.settings import SourceSettings
from m4.data.tally import Tally
from m4.evaluation.predictor import Predictor
from m4.models.language.building import decoder_layers
from m4.models.layout import lay_out
from m4.models.loading.weights import load_weights
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor
from m4.training.adapters import add_lora
from m4.training.callbacks import Callback
from m4.training.callbacks.gates import Gates
from m4.training.checkpoints.as_model import model_from_checkpoint
from m4.training.checkpoints.checkpoint import Checkpoint
from m4.training.config.settings import RunSettings
from m4.training.engines import Losses
from m4.training.families.flops import FlopCounter
from m4.training.families.start import first_model, loading_options, original_weights
from m4.training.feature_cache import open_cache

logger = logging.getLogger(__name__)


class Composed:
    def __init__(self, run: RunSettings, dtype: torch.dtype, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            model = model_from_checkpoint(checkpoint, merge_adapters=False, **loading_options(run, dtype))
            processor = VLOOMProcessor.for_model(model)
        else:
            model, processor = first_model(run, dtype)
        if run.model.lora:
            add_lora(model, run.model.lora, run.train.seed)
            if checkpoint:
                load_weights(model, checkpoint.store.tensors("weights"), optional=frozenset(model.state_dict()))
        if run.train.activation_checkpointing:
            model.activation_checkpointing_enable()
        self.run, self.model, self.encoder = run, model, DocumentEncoder(processor, run.data)
        self._cache = open_cache(model, self.encoder.images, run.train)
        self._flops = FlopCounter(model)
        self._packs, self._joins_rows = _packing(model, run)

    def collator(self, sources: list[SourceSettings]) -> Collator:
        laying_out, hashes = partial(lay_out, self.model.fusion), self._cache is not None
        return Collator(self.encoder, self.run.data, sources, self._packs, self._joins_rows, laying_out, hashes)

    def loss(self, wrapped: nn.Module, batch: Batch, learned_tokens: int) -> Losses:
        pictures = {}
        if batch.pictures and self._cache and self.model.training:
            pictures["vision_features"] = self._cache.features(batch.pictures)
        elif batch.pictures:
            pictures["pixel_values"] = self.encoder.images.normalize(batch.pictures.stacked())
        output = wrapped(**batch.inputs, **pictures, num_items_in_batch=learned_tokens, z_loss=self.run.train.z_loss)
        return Losses(output.loss, output.token_losses)

    def answer(self, prompt: Document, max_new_tokens: int, device: torch.device) -> str:
        return Predictor(self.model, self.encoder, device).generate([prompt], max_new_tokens)[0]

    def part_of(self, name: str) -> str:
        return part_of(self.model, name)

    def blocks(self) -> list[nn.Module]:
        return [*decoder_layers(self.model.language_model), *self.model.cross_attention]

    def flops(self, tally: Tally) -> float:
        pictures, spared = tally.total("images"), self._cache.take_hits() if self._cache else 0
        return self._flops.count(tally.total("tokens"), tally.total("learned_tokens"), pictures, pictures - spared)

    def callbacks(self) -> list[Callback]:
        gates = [Gates(self.model)] if self.model.cross_attention else []
        return [*gates, self._cache] if self._cache else [*gates]

    def describe(self, folder: Path) -> None:
        self.model.config.architectures = [type(self.model).__name__]
        for part in (self.model.config, self.model.generation_config, self.encoder.processor):
            part.save_pretrained(folder)

    def original_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        return original_weights(self.model, self.run.model.pretrained, names)


def part_of(model: VLOOMForCausalLM, name: str) -> str:
    if name.startswith("vision_model."):
        return "vision"
    if not name.startswith("language_model."):
        return "connector"
    if ".additional_" in name:
        return "added_tokens"
    parameter = model.get_parameter(name)
    in_head = any(parameter is own for own in model.get_output_embeddings().parameters())
    return "lm_head" if in_head and parameter is not model.get_input_embeddings().weight else "language"


def _packing(model: VLOOMForCausalLM, run: RunSettings) -> tuple[bool, bool]:
    """Whether a row may hold several documents, and whether a micro-batch's rows may become one."""
    traits, data, family = model.traits, run.data, model.config.text_config.model_type
    longest = padded_length(data.seq_len, data.pad_to_length, data.pad_to_multiple_of)
    packs = traits.isolates_documents and longest <= traits.longest_packed_row
    if data.packing and not packs:
        logger.warning("%s models cannot keep packed documents apart, so each runs in a padded row of its own.", family)
    elif data.packing and not traits.attends_by_document:
        logger.warning("%s models take no document boundaries, so attention runs under a slower, dense mask.", family)
    fits = data.seq_len * run.train.micro_batch_size <= traits.longest_packed_row
    return packs, traits.attends_by_document and fits
