"""A run's documents in the order of training, as text that people can read and compare."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from m4.data.cutting import first_tokens
from m4.data.encoding import DocumentEncoder
from m4.data.lane import Feed, Lane
from m4.data.packing import Segment
from m4.models.language.tokens import IMAGE

logger = logging.getLogger(__name__)


def listed_documents(feed: Feed, encoder: DocumentEncoder, *, one_epoch: bool) -> Iterator[dict[str, Any]]:
    """A document that takes several rows stands once, whole, where it begins."""
    lanes = [Lane(feed, encoder, index, None) for index in range(feed.lanes)]
    while lanes:
        for lane in list(lanes):
            row = lane.next_row()
            for skip in row.skips:
                logger.warning("%s is skipped: %s", skip.origin, skip.reason)
            for segment in row.segments:
                if not segment.continues and not (one_epoch and segment.epoch):
                    yield _described(segment, feed, encoder)
            if not row.segments or (one_epoch and _is_past_the_first_epoch(lane)):
                lanes.remove(lane)


def _is_past_the_first_epoch(lane: Lane) -> bool:
    return all(stream.epoch for stream in lane.streams) and all(piece.address.epoch for piece in lane.packer.pending)


def _described(segment: Segment, feed: Feed, encoder: DocumentEncoder) -> dict[str, Any]:
    shard = feed.datasets[segment.source].shard(segment.address.shard)
    document = shard.read(segment.address.record).in_epoch(segment.epoch)
    runs, decode = encoder.runs(document), encoder.processor.tokenizer.decode
    runs = first_tokens(runs, len(segment.ids)) if document.is_chat else runs
    learned = []
    for number, run in enumerate(runs):
        is_learned = run.learned & (np.arange(len(run)) + number > 0)
        edges = np.flatnonzero(np.diff(is_learned, prepend=False, append=False)).reshape(-1, 2)
        learned += [decode(run.ids[start:end]) for start, end in edges]
    return {
        "origin": segment.origin,
        "text": "".join(IMAGE if run.pictures else decode(run.ids) for run in runs),
        "learned": learned,
        "images": sum(len(run.pictures) for run in runs),
    }
