"""A sample of a data set's records that stands for all of it, even if its files are sorted by class."""

import numpy as np

from m4.data.dataset import Dataset
from m4.data.sampling.order import Address

# Each must be opened, and a remote one downloaded.
MOST_SHARDS = 128


def spread_records(dataset: Dataset, count: int, seed: int = 0) -> list[Address]:
    """Up to `count` records in the order of the files, the same ones every time."""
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
