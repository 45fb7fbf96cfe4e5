"""Some or all of a data set's records, the same ones every time."""

from collections.abc import Iterator

import numpy as np

from m4.data.dataset import Dataset
from m4.data.sampling.order import Address, shuffled

# Each must be opened, and a remote one downloaded.
MOST_SHARDS = 128


def all_records(dataset: Dataset) -> Iterator[Address]:
    for number in range(dataset.num_shards):
        yield from (Address(0, number, record) for record in range(len(dataset.shard(number))))


def records_of_few_shards(dataset: Dataset, count: int) -> Iterator[Address]:
    """Up to `count` records, from as few shards as hold them."""
    chance = np.random.default_rng(0)
    for number in chance.permutation(dataset.num_shards).tolist():
        chosen = np.sort(shuffled(dataset.shard(number), chance)[:count]).tolist()
        yield from (Address(0, number, record) for record in chosen)
        if not (count := count - len(chosen)):
            return


def spread_records(dataset: Dataset, count: int, seed: int = 0) -> list[Address]:
    """Up to `count` records in the order of the files. They stand for all, even if the files are sorted by class."""
    chance, total = np.random.default_rng(seed), 0
    sizes: dict[int, int] = {}
    for number in chance.permutation(dataset.num_shards).tolist():
        if len(sizes) >= MOST_SHARDS and total >= count:
            break
        sizes[number] = len(dataset.shard(number))
        total += sizes[number]
    numbers = sorted(sizes)
    starts = np.cumsum([0, *(sizes[number] for number in numbers)])
    chosen = np.sort(chance.choice(total, min(count, total), replace=False))
    places = np.searchsorted(starts, chosen, side="right") - 1
    return [Address(0, numbers[place], int(n - starts[place])) for n, place in zip(chosen, places, strict=True)]
