"""Random initial weights that do not depend on the device, the dtype or the sharding."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from m4.compat.transformers import local_torch_dtype, mark_initialized
from m4.models.loading import shards

_CONSTRUCTOR = "_vloom_constructor"


def draw_seed() -> int:
    """One draw from the global generator, so that `torch.manual_seed` decides the initial weights."""
    return int(torch.randint(2**31, (), device="cpu"))


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(name.encode(), seed))
        yield


@contextmanager
def plainly(seed: int, name: str) -> Iterator[None]:
    """Modules built inside are whole, seeded, in fp32 and on the CPU."""
    with shards.unsharded(), torch.device("cpu"), local_torch_dtype(torch.float32), seeded(seed, name):
        yield


def built_apart(construct: Callable[[], nn.Module]) -> nn.Module:
    """A user's module in the default dtype, which starts with the values that its own constructor gives."""
    dtype = torch.get_default_dtype()
    # A constructor may touch its layers' weights, which zero.Init would have taken away.
    with shards.unsharded():
        module = construct()
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    for part in module.modules():
        mark_initialized(part)
    vars(module)[_CONSTRUCTOR] = construct
    shards.gather_with_children(module)
    shards.shard_if_enabled(module)
    return module


def copy_all(source: nn.Module, target: nn.Module, is_wanted: Callable[[str], bool]) -> None:
    """The wanted parameters and buffers, those that are never saved included."""
    values = dict(chain(source.named_parameters(), source.named_buffers()))
    for name, tensor in chain(target.named_parameters(), target.named_buffers()):
        if is_wanted(name):
            shards.write(tensor, values[name])


def initialize(model: PreTrainedModel, seed: int, is_wanted: Callable[[str], bool]) -> None:
    """Initialise the parameters whose names are wanted, each module as the model that owns it says."""

    def visit(module: nn.Module, owner: PreTrainedModel, prefix: str) -> None:
        if construct := vars(module).get(_CONSTRUCTOR):
            with plainly(seed, prefix):
                fresh = construct()
            copy_all(fresh, module, lambda name: is_wanted(prefix + name))
            return
        for name, child in module.named_children():
            visit(child, child if isinstance(child, PreTrainedModel) else owner, f"{prefix}{name}.")
        # A module may set its children's weights too, as GPT-2's does to scale them by depth.
        near = {
            prefix + name: parameter
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if name.count(".") <= 1
        }
        wanted = {id(parameter): parameter for name, parameter in near.items() if is_wanted(name)}
        if wanted:
            others = [parameter for parameter in near.values() if id(parameter) not in wanted]
            with _on_cpu_in_fp32(list(wanted.values()), others), seeded(seed, prefix):
                owner._init_weights(module)

    with torch.no_grad():
        visit(model, model, "")


@contextmanager
def _on_cpu_in_fp32(kept: list[Any], discarded: list[Any]) -> Iterator[None]:
    """Stand CPU copies in for parameters; afterwards only changes to the `kept` ones count."""
    with shards.gathered(kept, write=True):
        originals = {parameter: parameter.data for parameter in (*kept, *discarded)}
        for parameter in originals:
            parameter.data = torch.zeros(shards.full_shape(parameter), dtype=torch.float32, device="cpu")
        for parameter in kept:
            parameter.data.copy_(originals[parameter])
        try:
            yield
            for parameter in kept:
                originals[parameter].copy_(parameter.data)
        finally:
            for parameter, data in originals.items():
                parameter.data = data
