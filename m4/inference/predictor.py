"""Asking a model about documents: to continue them, to rank their endings, or for their loss."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from m4.data.batching.cutting import Tokens
from m4.data.batching.encoding import DocumentEncoder
from m4.data.batching.images import ImageBytes
from m4.data.batching.padding import padded_collate
from m4.data.document import Document, Picture, Video
from m4.data.settings import EncodingSettings
from m4.devices import without_planned_attention
from m4.errors import UsageError
from m4.models import calling
from m4.models.language.context import context_length
from m4.models.language.loss import IGNORE_INDEX
from m4.models.parts import is_own

# The most rows that continue cached prompts at once.
RANKED_AT_ONCE = 128
# The most tokens, padding included, whose losses are taken at once, unless one row has more.
SCORED_AT_ONCE = 8192


@dataclass(frozen=True)
class Continuation:
    ids: list[int]
    text: str
    # Whether it reached its limit or the end of the context before the model ended it.
    is_cut: bool


class Predictor:
    def __init__(self, model: Any, encoder: DocumentEncoder, device: torch.device | None = None) -> None:
        self.model, self.encoder, self.device = model, encoder, device or model.device
        self.context = context_length(model.config)

    def with_settings(self, settings: EncodingSettings) -> Self:
        return type(self)(self.model, type(self.encoder)(self.encoder.processor, settings), self.device)

    def inputs(self, rows: list[Tokens], side: str) -> dict[str, Any]:
        self._check_length(max(map(len, rows)))
        samples = [{"tokens": row.ids, "labels": np.where(row.learned, row.ids, IGNORE_INDEX)} for row in rows]
        padded = padded_collate(samples, -1, IGNORE_INDEX, padding_side=side)
        real = padded["tokens"] >= 0
        ids = torch.where(real, padded["tokens"], torch.tensor([[self._padding_of(row)] for row in rows]))
        inputs = {"input_ids": ids, "attention_mask": real.long(), "labels": padded["labels"]}
        inputs |= self._images(rows, ids)
        return {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in inputs.items()}

    def _padding_of(self, row: Tokens) -> int:
        """A token of its own. A repetition penalty would also count any other, but only in a batch."""
        return int(next(iter(row.ids[~np.isin(row.ids, self.encoder.media_ids)]), self.encoder.pad_id))

    def _images(self, rows: list[Tokens], ids: Tensor) -> dict[str, Any]:
        images = [image for row in rows for image in row.images]
        views = [view for image in images for view in self.encoder.pixels(image)]
        return ImageBytes.of(views, self.encoder.times(images)).inputs(self.encoder.image_processor) if views else {}

    def generate(self, prompts: list[Document], max_new_tokens: int, **options: Any) -> list[str]:
        """Greedily, unless `options` for the model's `generate` say otherwise."""
        rows = [self.encoder.whole(prompt) for prompt in prompts]
        return [each.text for each in self.continue_rows(rows, max_new_tokens, **options)]

    def continue_rows(
        self, rows: list[Tokens], max_new_tokens: int, is_enough: Callable[[str], bool] | None = None, **options: Any
    ) -> list[Continuation]:
        """None goes beyond the model's context. One may end early once its text `is_enough`."""
        left = list(range(len(rows)))
        found: dict[int, Continuation] = {}
        while left:
            said = self._continued([rows[number] for number in left], max_new_tokens, is_enough, options)
            found |= dict(zip(left, said, strict=True))
            # The longest prompt sets a batch's room, so the others try again if they needed more.
            left = [n for n in left if found[n].is_cut and len(found[n].ids) < self._room(len(rows[n]), max_new_tokens)]
        return [found[number] for number in range(len(rows))]

    def _continued(
        self, rows: list[Tokens], max_new_tokens: int, is_enough: Callable[[str], bool] | None, options: dict[str, Any]
    ) -> list[Continuation]:
        inputs = self.inputs(rows, "left")
        del inputs["labels"]
        start, decode = inputs["input_ids"].shape[1], self.encoder.tokenize.decode
        room = self._room(start, max_new_tokens)

        def are_enough(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            assert is_enough
            texts = (decode(own) for own in ids[:, start:].tolist())
            return torch.tensor(list(map(is_enough, texts)), device=ids.device)

        options = options | ({"stopping_criteria": [are_enough]} if is_enough else {})
        ends = self.model.generation_config.eos_token_id
        found = []
        for ids in self._generated(inputs | {"do_sample": False, "max_new_tokens": room} | options)[:, start:].tolist():
            length = next(iter(np.flatnonzero(np.isin(ids, [] if ends is None else ends))), len(ids))
            found.append(Continuation(ids[:length], decode(ids[:length]), bool(length >= room)))
        return found

    def _check_length(self, length: int) -> None:
        if self.context and length > self.context:
            raise UsageError(f"A prompt has {length} tokens, more than the model's {self.context} positions.")

    def _room(self, length: int, max_new_tokens: int) -> int:
        """After a prompt of this length. The last new token takes no position."""
        self._check_length(length)
        return min(max_new_tokens, self.context + 1 - length) if self.context else max_new_tokens

    def _generated(self, arguments: dict[str, Any]) -> Tensor:
        return self.model.generate(**arguments)

    @torch.no_grad()
    @without_planned_attention()
    def losses(self, rows: list[Tokens]) -> list[float]:
        """Each row's summed cross-entropy."""
        return [loss for batch in _batches(rows) for loss in self._losses(batch)]

    def _losses(self, rows: list[Tokens]) -> list[float]:
        if is_own(type(self.model)):
            # One at a time, which asks the least of a user's architecture.
            scored = (calling.score(self.model, self.inputs([row], "right") | {"return_logits": False}) for row in rows)
            return [float(found.token_losses.double().sum()) for found in scored]
        return self.model(**self.inputs(rows, "right"), return_logits=False).token_losses.double().sum(1).tolist()

    @torch.no_grad()
    @without_planned_attention()
    def rank(self, groups: list[list[Document]]) -> list[list[float]]:
        """Each document's log-likelihood. What a group's documents begin with goes through the model once."""
        encoded = [[self.encoder.whole(document) for document in group] for group in groups]
        shared = [_shared_length(group) for group in encoded]
        # The last shared token is held back, to predict each ending's first.
        prompts = [group[0][: length - 1] for group, length in zip(encoded, shared, strict=True)]
        if is_own(type(self.model)) or not all(map(len, prompts)) or not self.model.cache_is_sound:
            return [[-loss for loss in self.losses(group)] for group in encoded]
        inputs = self.inputs(prompts, "left")
        last = [group[0][length - 1 : length] for group, length in zip(encoded, shared, strict=True)]
        held_back = [[int(token.ids[0]) if token.learned[0] else IGNORE_INDEX] for token in last]
        targets = torch.cat([inputs.pop("labels")[:, 1:], torch.tensor(held_back, device=self.device)], dim=1)
        scored = max(1, int((targets != IGNORE_INDEX).any(0).cummax(0).values.sum()))
        start = self.model(**inputs, use_cache=True, logits_to_keep=scored)
        before = F.cross_entropy(start.logits.float().mT, targets[:, -scored:], reduction="none").double().sum(1).cpu()

        widest, step = max(map(len, groups)), max(1, RANKED_AT_ONCE // len(groups))
        scores = []
        for first in range(0, widest, step):
            columns = range(first, min(widest, first + step))
            endings = [
                Tokens(tokens.ids[length - 1 :], tokens.learned[length - 1 :])
                for group, length in zip(encoded, shared, strict=True)
                for tokens in (group[min(column, len(group) - 1)] for column in columns)
            ]
            cache = start.cache if columns.stop == widest else deepcopy(start.cache)
            cache.batch_repeat_interleave(len(columns))
            rest = self.inputs(endings, "right")
            earlier = inputs["attention_mask"].repeat_interleave(len(columns), dim=0)
            rest["attention_mask"] = torch.cat([earlier, rest["attention_mask"]], dim=1)
            losses = self.model(**rest, cache=cache, use_cache=True, return_logits=False).token_losses
            scores.append(losses.double().sum(1).view(len(groups), -1).cpu())
        totals = -(torch.cat(scores, dim=1) + before[:, None])
        return [row[: len(group)] for row, group in zip(totals.tolist(), groups, strict=True)]

    @torch.no_grad()
    @without_planned_attention()
    def embed(self, image: Picture) -> Tensor:
        """The mean of the encoder's tokens for the whole image, or for all of a clip's frames."""
        views = self.encoder.pixels(image)[0 if isinstance(image, Video) else -1 :]
        pixels = self.encoder.image_processor.normalize(torch.from_numpy(views)).to(self.device)
        return self.model.encoder_features(pixels).float().mean((0, 1)).cpu()


def _batches(rows: list[Tokens]) -> Iterator[list[Tokens]]:
    size = max(1, SCORED_AT_ONCE // max(map(len, rows)))
    return (rows[first : first + size] for first in range(0, len(rows), size))


def _shared_length(rows: list[Tokens]) -> int:
    shortest = min(map(len, rows))
    differs = np.ptp([row.ids[:shortest] for row in rows], axis=0) != 0
    return int(differs.argmax()) if differs.any() else shortest - 1
