"""The loss on held-out documents, with their own pictures and with others', and a few sample answers."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from m4.data.blind import swap_pictures
from m4.data.collate import Collator
from m4.data.dataset import Dataset, Skip
from m4.data.document import Document
from m4.data.lane import describe_skips
from m4.data.loader import sample_records
from m4.data.order import Address
from m4.data.packing import Packer, Piece, Row
from m4.data.settings import source_names
from m4.distributed import ranks
from m4.errors import UsageError, first_line
from m4.evaluation.predictor import Predictor
from m4.evaluation.samples import Sample, with_examples
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.images import thumbnail
from m4.training.config.settings import RunSettings
from m4.training.engines import Engine
from m4.training.tally import Tally, losses_by_source, over_ranks

logger = logging.getLogger(__name__)

# A loss that rises by less than this share without the right pictures does not depend on them.
LEAST_BLIND_GAP = 0.002
SAMPLE_TOKENS = 24


@dataclass
class Validator:
    run: RunSettings
    model: VLOOMForCausalLM
    engine: Engine
    device: torch.device
    collate: Collator
    datasets: list[Dataset]

    def validate(self) -> tuple[dict[str, Any], list[Skip]]:
        """The same documents every time, however many ranks share them."""
        held_out, unreadable = self._held_out
        documents = [sample.document for _, _, sample in held_out]
        report, tally = self._loss(documents)
        if not tally.total("learned_tokens"):
            raise UsageError(f"data.validation has no usable document.{describe_skips(unreadable + tally.skips)}")
        metrics = {"val_loss": report["loss"], "val_sources": report["sources"]}
        swapped = swap_pictures(documents)
        if swapped and report["loss"] and (blind := self._loss(swapped)[0]["loss"]):
            metrics["val_blind_gap"] = gap = blind - report["loss"]
            if gap < LEAST_BLIND_GAP * report["loss"]:
                logger.warning(
                    "The model is not using its pictures: with the wrong ones, the loss changes by %+.4f.", gap
                )
        return metrics, unreadable + tally.skips

    def samples(self) -> list[dict[str, str]]:
        """Every rank makes the same ones, since under ZeRO-3 they must all run."""
        predictor, shown = Predictor(self.model, self.collate.encoder, self.device), []
        short = (sample for _, _, sample in self._held_out[0] if len(sample.question.pictures) == 1)
        for sample in islice((s for s in short if len(s.question.text) < 500), self.run.train.validation_samples):
            try:
                picture = thumbnail(sample.question.pictures[0].load())
                with self.engine.autocast():
                    (answer,) = predictor.generate([with_examples([], sample, None)], SAMPLE_TOKENS)
            except UsageError:
                # The validation loss has named it.
                continue
            shown.append(
                {"picture": picture, "prompt": sample.question.text, "truth": sample.answers[0][:200], "answer": answer}
            )
        return shown

    @cached_property
    def _held_out(self) -> tuple[list[tuple[int, Address, Sample]], list[Skip]]:
        found, skips = [], []
        for source, dataset in enumerate(self.datasets):
            for address in sample_records(dataset, self.run.data.validation_documents):
                shard = dataset.shard(address.shard)
                try:
                    document = shard.read(address.record)
                    document.check(self.run.data.max_pictures)
                    found.append((source, address, Sample(shard.origin(address.record), document)))
                except UsageError as error:
                    skips.append(Skip(shard.origin(address.record), first_line(error)))
        return found, skips

    def _rows(self, documents: list[Document]) -> Iterator[Row]:
        mine = islice(zip(self._held_out[0], documents, strict=True), ranks.rank(), None, ranks.world_size())

        def draw(row: Row) -> list[Piece] | None:
            for (source, address, sample), document in mine:
                return packer.pieces(lambda: document, source, address, sample.origin, row)  # noqa: B023
            return None

        packer = Packer(self.collate.encoder, draw)
        while (row := packer.next_row()).segments or row.skips:
            yield row

    def _loss(self, documents: list[Document]) -> tuple[dict[str, Any], Tally]:
        rows, count = self._rows(documents), len(self.datasets)
        tally, losses = Tally.of([], count), np.zeros(count)
        # A rank that has run out goes on with empty batches: under ZeRO-3 the others need its shards.
        while any(ranks.gather(bool(mine := list(islice(rows, self.run.train.micro_batch_size))))):
            batch = self.collate([row for row in mine if row.segments])
            output = self.engine.forward(**batch.on(self.device))
            losses += losses_by_source(output.token_losses, batch.sources, count).cpu().numpy()
            tally += Tally.of(mine, count)
        tally = over_ranks(tally)
        return tally.report(np.sum(ranks.gather(losses), axis=0), source_names(self.collate.sources)), tally
