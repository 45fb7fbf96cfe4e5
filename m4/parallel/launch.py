"""Joining the other ranks, under whichever launcher started them."""

import atexit
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from m4.compat.deepspeed import forget_process_group
from m4.errors import UsageError, first_line
from m4.parallel import ranks

# Whether a group of several ranks was started here.
_is_ours = False


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """torch's rendezvous variables. torchrun, accelerate and deepspeed set them; plain srun sets only its own."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return {"LOCAL_RANK": environment.get("LOCAL_RANK", "0")}
    # SLURM_NTASKS would be set in a batch script too, where there is one process.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_node_address(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(20000 + int(environment["SLURM_JOB_ID"]) % 9000),
    }


def _first_node_address(node_list: str) -> str:
    def show(*what: str) -> str:
        return subprocess.run(["scontrol", "show", *what], capture_output=True, text=True, check=True).stdout

    try:
        node = show("hostnames", node_list).split()[0]
        address = re.search(r"NodeAddr=(\S+)", show("node", node))
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(f"Cannot ask scontrol for the first node ({error}). Set MASTER_ADDR.") from error
    return address[1] if address else node


@contextmanager
def joined(timeout: timedelta, *, even_alone: bool) -> Iterator[torch.device]:
    """Inside, this process is one of the run's ranks. A collective that waits longer than `timeout` fails."""
    variables = rank_variables(os.environ)
    alone = variables.get("WORLD_SIZE", os.environ.get("WORLD_SIZE")) == "1"
    if alone and not even_alone:
        # accelerate would take them for a launcher's, and wait for a rendezvous.
        variables = {}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # srun may show each task only its own GPU.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if variables:
            os.environ["LOCAL_RANK"] = str(device.index)
        torch.cuda.set_device(device)
    global _is_ours
    atexit.unregister(_leave)
    starts_group = not dist.is_initialized() and (even_alone or not alone)
    if starts_group:
        on_gpu = device.type == "cuda"
        meeting: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if alone else {}
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", timeout=timeout, device_id=device if on_gpu else None, **meeting
        )
        _is_ours = not alone
    try:
        with nullcontext() if alone else ranks.with_host_group(timeout):
            if not alone:
                _take_share_of_threads()
            yield device
        # Kept for the program's next run, since a launcher's rendezvous serves only once. After a failure the other
        # ranks may be gone, and closing the group would wait for them.
        if _is_ours:
            atexit.register(_leave)
    except RuntimeError as error:
        if alone or not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        raise UsageError(
            f"Rank {ranks.rank()} has lost another, which has died or has not answered for train.timeout_minutes: "
            + re.sub(r"^\[.*?\] ", "", first_line(error))
        ) from error
    finally:
        if starts_group and alone:
            dist.destroy_process_group()
            forget_process_group()
        for name, value in before.items():
            os.environ.pop(name)
            if value is not None:
                os.environ[name] = value


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        # DeepSpeed keeps the group alive. If its threads still hold a tensor when Python exits, the process aborts.
        time.sleep(0.5)


def _take_share_of_threads() -> None:
    """Ranks that may run on the same cores divide them, unless the user has chosen a number."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    places = ranks.gather((socket.gethostname(), cores))
    neighbours = sum(host == socket.gethostname() and bool(theirs & cores) for host, theirs in places)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), max(1, len(cores) // neighbours)))
