"""Checks of what the ranks share."""

import time

import torch
import torch.distributed as dist

from m4.parallel import ranks
from m4.training.cluster.selftest.site import Figures, Site, Skipped, Wrong

TIMED_BYTES = {"cpu": 2**24, "cuda": 2**28}


def collectives(site: Site) -> Figures:
    """Those that DDP and ZeRO use, on the devices, and the hosts' own."""
    rank, world = _need_ranks()
    numbers = torch.arange(world, dtype=torch.float32, device=site.device)
    summed, first, mine = numbers * (rank + 1), numbers + rank, numbers.new_empty(1)
    gathered = [numbers.new_empty(1) for _ in range(world)]
    dist.all_reduce(summed)
    dist.broadcast(first, src=0)
    dist.all_gather(gathered, numbers[rank : rank + 1].clone())
    dist.reduce_scatter(mine, [part.clone() for part in numbers.split(1)])
    results = {
        "all_reduce": torch.equal(summed, numbers * (world * (world + 1) // 2)),
        "broadcast": torch.equal(first, numbers),
        "all_gather": torch.equal(torch.cat(gathered), numbers),
        "reduce_scatter": mine.item() == rank * world,
        "the hosts' sum": ranks.summed([1])[0] == world,
        "the hosts' gather": ranks.gather(rank) == list(range(world)),
    }
    large, best = numbers.new_zeros(TIMED_BYTES[site.device.type] // 4), float("inf")
    for _ in range(4):
        started = time.perf_counter()
        dist.all_reduce(large)
        large[0].item()
        best = min(best, time.perf_counter() - started)
    if wrong := [name for name, right in results.items() if not right]:
        raise Wrong(f"Wrong results from {', '.join(wrong)}.")
    return {"all_reduce_gb_per_second": large.nbytes / best / 1e9}


def shared_folder(site: Site) -> Figures:
    """Each rank writes a part of every checkpoint."""
    rank, world = _need_ranks()
    advice = f"Not all ranks share {site.folder.parent}. Give --folder a place that every node can reach."
    if not all(ranks.gather(site.folder.is_dir())):
        raise Wrong(advice)
    ranks.on_each((site.folder / f"rank-{rank}").touch)
    if not all((site.folder / f"rank-{other}").exists() for other in range(world)):
        raise Wrong(advice)
    return {}


def _need_ranks() -> tuple[int, int]:
    if ranks.world_size() == 1:
        raise Skipped("There is one process. Start this under a launcher to check the others.")
    return ranks.rank(), ranks.world_size()
