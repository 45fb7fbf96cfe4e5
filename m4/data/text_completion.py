"""Plain text as samples for `padded_collate`, for your own training loop."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from m4.data.readers.tables.detect import TABLES, kind_of
from m4.data.readers.tables.table import Options
from m4.data.settings import Limits
from m4.data.source import SourceSettings
from m4.data.storage.places import expand
from m4.errors import UsageError

Sample = dict[str, list[int]]


class TextCompletionDataset(Dataset[Sample]):
    def __init__(self, items: Sequence[Any], encode: Callable[[Any], list[int]]) -> None:
        self._items, self._encode = items, encode

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Sample:
        tokens = self._encode(self._items[index])
        return {"tokens": tokens, "labels": list(tokens)}


def text_completion_dataset(
    tokenizer: PreTrainedTokenizerBase,
    source: str | os.PathLike[str],
    *,
    column: str = "text",
    max_seq_len: int | None = None,
    packed: bool = False,
    **load_dataset_kwargs: Any,
) -> TextCompletionDataset:
    """A sample for each line of a file, or each row of what `datasets.load_dataset(source, ...)` gives.

    A sample is BOS, the text and EOS, truncated to `max_seq_len`; its labels are the same, unshifted. Blank lines are
    left out. With `packed`, the texts are joined end to end and cut into samples of `max_seq_len`, losing nothing.
    """
    if max_seq_len is not None and max_seq_len < 1:
        raise UsageError(f"max_seq_len must be positive, not {max_seq_len}.")
    if packed and max_seq_len is None:
        raise UsageError("packed=True needs max_seq_len, the length of a pack.")
    texts = [text for text in _texts(os.fspath(source), column, load_dataset_kwargs) if text and text.strip()]
    encode = partial(_encoded, tokenizer, None if packed else max_seq_len)
    if not packed:
        return TextCompletionDataset(texts, encode)
    assert max_seq_len
    tokens = list(chain.from_iterable(map(encode, texts)))
    return TextCompletionDataset([tokens[i : i + max_seq_len] for i in range(0, len(tokens), max_seq_len)], list)


def _encoded(tokenizer: PreTrainedTokenizerBase, limit: int | None, text: str) -> list[int]:
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return [token for token in (tokenizer.bos_token_id, *ids, tokenizer.eos_token_id) if token is not None][:limit]


def _texts(source: str, column: str, load_dataset_kwargs: dict[str, Any]) -> list[str]:
    files = [] if "data_files" in load_dataset_kwargs else [place for place in expand(source) if place.is_file()]
    if not files:
        import datasets

        try:
            rows = datasets.load_dataset(source, **{"split": "train"} | load_dataset_kwargs)
        except (OSError, ValueError) as error:
            # The cause may quote a signed URL.
            raise UsageError(f"{source} is not a file, and datasets cannot load it: {error}") from None
        if column not in rows.column_names:
            raise UsageError(f"{source} has no column {column!r}. It has {rows.column_names}.")
        return list(rows[column])
    settings = {"path": source, "columns": {"text": column}, "encoding": load_dataset_kwargs.get("encoding")}
    options, texts = Options(SourceSettings.parse(settings), Limits()), []
    for file in files:
        table = TABLES[kind_of(file, options)](file, options)
        for index in range(len(table)):
            try:
                texts.append(table.record(index)[column])
            except (UsageError, KeyError) as error:
                reason = f"It has no {column!r}." if isinstance(error, KeyError) else error
                raise UsageError(f"{table.origin(index)}: {reason}") from error
    return texts
