"""All that the trainer knows about a kind of model."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from m4.checkpoints.checkpoint import Checkpoint
from m4.config.settings import RunSettings
from m4.data.batching.collate import Batch, Collator
from m4.data.batching.encoding import DocumentEncoder
from m4.data.batching.tally import Tally
from m4.data.source import SourceSettings
from m4.families.flops import Flops
from m4.models.language.loss import Reduction, Scores


class Family(Protocol):
    """A run's model, with whatever encodes documents for it."""

    @property
    def model(self) -> Any: ...

    @property
    def encoder(self) -> DocumentEncoder: ...

    @property
    def has_own_code(self) -> bool:
        """If so, a result may depend on which rows share a micro-batch, and any weight may go unused in one."""

    def collator(self, sources: list[SourceSettings]) -> Collator:
        """It encodes documents and collates rows, in the loader's workers."""

    def score(self, batch: Batch, reduction: Reduction) -> Scores:
        """Run the model on a batch that is on its device, and reduce the logits that predict the learned tokens."""

    def part_of(self, name: str) -> str:
        """Whose rate a parameter has: `connector`, `added_tokens`, `vision`, `language` or `lm_head`."""

    def changing_state(self) -> Collection[str]:
        """What may change without being trained, such as running statistics, by its name in the state dict."""

    def blocks(self) -> list[nn.Module]:
        """What `train.compile` compiles."""

    def flops(self, tally: Tally) -> Flops:
        """What this rank's step has cost."""

    def after_step(self) -> None:
        """The host has waited for the device by now."""

    def describe(self, folder: Path, prompt_form: str) -> None:
        """Write the files that make a model's folder of its weights. It is trained on `chat` or `plain` prompts."""

    def check_description(self, folder: Path) -> None:
        """Refuse a model that could not be loaded again from what `describe` has written."""

    def describe_code(self, folder: Path) -> None:
        """Write those of them that hold or name a user's code, which may have changed since the run began."""

    def original_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Those of these weights that a new run read from files, as they are there."""


# Builds a new run's model in a dtype or, given a checkpoint, the model that it holds.
FamilyBuilder = Callable[[RunSettings, torch.dtype, Checkpoint | None], Family]
