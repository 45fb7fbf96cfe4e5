"""Slots, packing and collating."""

import json
from collections import Counter
from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st

from m4.data.batching.collate import Collator
from m4.data.batching.encoding import DocumentEncoder
from m4.data.batching.slot import BatchSlot, Feed
from m4.data.dataset import Dataset
from m4.data.document import Document, Picture, Text
from m4.data.readers.shards import ListShard
from m4.data.sampling.order import Stream
from m4.data.sampling.shuffle import WIDTH
from m4.data.settings import DataSettings
from tests.data.test_encoding import encoder_for
from tests.tiny import make_image

PROCESSOR = encoder_for().processor
LENGTHS = st.lists(st.integers(1, 90), min_size=1, max_size=25)


def dataset(*shards, opened=None):
    def open_shard(index):
        if opened is not None:
            opened.append(index)
        return ListShard(str(index), shards[index])

    return Dataset("test", [partial(open_shard, index) for index in range(len(shards))], str)


def documents(lengths):
    return [
        Document((*[Picture(make_image(n, (2, 2)))] * (n % 3), Text(f"{n % 10}" * length)))
        for n, length in enumerate(lengths)
    ]


def encoder(**settings):
    return DocumentEncoder(PROCESSOR, DataSettings(**{"train": ["a"], "seq_len": 40} | settings))


def summary(row):
    return [(segment.origin, segment.epoch, segment.ids.tolist()) for segment in row.segments]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(sum), st.integers(1, 7), st.integers(0, 99))
def test_in_an_epoch_each_record_goes_to_exactly_one_slot(sizes, slots, seed):
    data, seen = dataset(*(range(size) for size in sizes)), Counter()
    for slot in range(slots):
        stream = Stream(data, (seed,), slot, slots)
        while (address := next(stream)[0]).epoch < 2:
            seen[address.epoch, address.shard, address.record] += 1
    assert seen == {(epoch, shard, n): 1 for epoch in (0, 1) for shard, size in enumerate(sizes) for n in range(size)}


@given(LENGTHS, st.booleans())
def test_packing_places_every_chunk_of_an_epoch_once(lengths, packing):
    encode, listed = encoder(packing=packing), documents(lengths)
    expected = Counter(tuple(chunk.ids) for document in listed for chunk in encode.chunks(document))
    slot = BatchSlot(Feed([dataset(listed)], 0, 1), encode, 0, None)
    rows = [slot.packer.next_row() for _ in range(expected.total())]
    assert all(0 < sum(len(segment.ids) for segment in row.segments) <= 40 for row in rows)
    assert packing or {len(row.segments) for row in rows} == {1}
    assert Counter(tuple(s.ids) for row in rows for s in row.segments if s.epoch == 0) == expected


@given(LENGTHS, st.integers(0, 12))
def test_a_cursor_continues_exactly(lengths, stop):
    encode, listed = encoder(train=["a", {"path": "b", "weight": 2}]), documents(lengths)
    sources = [dataset(listed), dataset(listed[:3], listed[3:])]
    slot = BatchSlot(Feed(sources, 1, 2), encode, 1, None)
    for _ in range(stop):
        slot.packer.next_row()
    resumed = BatchSlot(Feed(sources, 1, 2), encode, 1, json.loads(json.dumps(slot.cursor)))
    for _ in range(4):
        assert summary(resumed.packer.next_row()) == summary(slot.packer.next_row())


@given(LENGTHS, st.sampled_from(["left", "right"]), st.sampled_from([None, 48]), st.booleans(), st.booleans())
def test_collating_keeps_every_token_label_and_image(lengths, side, fixed, packs, joins):
    encode = encoder(padding_side=side, pad_to_length=fixed, train=[{"path": "a", "loss_weight": 0.5}])
    slot = BatchSlot(Feed([dataset(documents(lengths))], 0, 1), encode, 0, None)
    rows = [slot.packer.next_row() for _ in range(3)]
    batch = Collator(encode, encode.settings, encode.settings.train, packs, packs and joins)(rows)
    inputs, pictures = batch.inputs, batch.images.stacked().tolist() if batch.images else []
    segments, real = [segment for row in rows for segment in row.segments], inputs["attention_mask"].bool()
    assert inputs["input_ids"][real].tolist() == [token for s in segments for token in s.ids]
    assert inputs["position_ids"][real].tolist() == [n for s in segments for n in range(len(s.ids))]
    assert (inputs["labels"][real] != -100).tolist() == [flag for s in segments for flag in s.learned]
    assert (inputs["labels"][~real] == -100).all() and batch.weights.tolist() == [0.5] * len(batch.targets)
    assert batch.targets.tolist() == [token for s in segments for token in s.ids[s.learned]]
    assert pictures == [view.tolist() for s in segments if s.pixels is not None for view in s.pixels]
    assert 3 * len(pictures) == torch.sum(inputs["input_ids"] == PROCESSOR.image_token_id)
    assert fixed in (None, real.shape[1]) and real[:, 0 if side == "right" else -1].all()


def test_a_mixture_follows_its_weights():
    encode = encoder(train=["a", {"path": "b", "weight": 3}], packing=False)
    slot = BatchSlot(Feed([dataset(documents([5])), dataset(documents([5]))], 0, 1), encode, 0, None)
    assert 0.7 < sum(slot.packer.next_row().segments[0].source for _ in range(600)) / 600 < 0.8


def test_a_resume_opens_no_more_shards_when_there_are_ten_times_as_many():
    def opened_to_resume(count):
        shards, opened = [documents([7] * 200)] * count, []
        slot = BatchSlot(Feed([dataset(*shards)], 0, 2), encoder(), 0, None)
        for _ in range(150):
            slot.packer.next_row()
        BatchSlot(Feed([dataset(*shards, opened=opened)], 0, 2), encoder(), 0, slot.cursor).packer.next_row()
        return len(opened)

    assert opened_to_resume(2 * WIDTH) == opened_to_resume(20 * WIDTH) == WIDTH
