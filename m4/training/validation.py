"""The loss on held-out documents."""

from itertools import islice
from typing import Any

import numpy as np
import torch

from m4.data.collate import Collator
from m4.data.dataset import Dataset
from m4.data.lane import describe_skips
from m4.data.loader import validation_rows
from m4.data.settings import source_names
from m4.distributed import ranks
from m4.errors import UsageError
from m4.training.engines import Engine
from m4.training.tally import Tally, losses_by_source, over_ranks


def validation_pass(
    engine: Engine, datasets: list[Dataset], collate: Collator, micro_batch_size: int, device: torch.device
) -> tuple[dict[str, Any], Tally]:
    """The same documents every time, however many ranks share them."""
    rows = validation_rows(datasets, collate.encoder, ranks.rank(), ranks.world_size())
    tally, losses = Tally.of([], len(datasets)), np.zeros(len(datasets))
    # A rank that has run out goes on with empty batches: under ZeRO-3 the others need its shards.
    while any(ranks.gather(bool(mine := list(islice(rows, micro_batch_size))))):
        batch = collate([row for row in mine if row.segments])
        output = engine.forward(**batch.on(device))
        losses += losses_by_source(output.token_losses, batch.sources, len(datasets)).cpu().numpy()
        tally += Tally.of(mine, len(datasets))
    tally = over_ranks(tally)
    if not tally.total("learned_tokens"):
        raise UsageError(f"data.validation has no usable document.{describe_skips(tally.skips)}")
    return tally.report(np.sum(ranks.gather(losses), axis=0), source_names(collate.sources)), tally
