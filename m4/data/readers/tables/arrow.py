"""Parquet files, and data sets of the `datasets` library."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from m4.data.document import BadRecord
from m4.data.readers.tables.nulls import without_nulls
from m4.data.readers.tables.table import Options, Record, Table, UnreadableFile
from m4.data.storage.content import Content, Entries
from m4.data.storage.places import Place
from m4.errors import UsageError, first_line, keeping_secret
from m4.urls import private_form

# Rows are laid out in runs of about this size, so that reading one reads little more.
RUN_BYTES = 2**16


class ParquetTable(Table):
    """A row group can only be read from its start, so each is laid out in the cache when it is first needed."""

    content: Content

    def __init__(self, place: Place, options: Options) -> None:
        import pyarrow
        import pyarrow.parquet

        self.place, self.options, self.content = place, options, options.content_of(place)
        try:
            with self.content.open() as file:
                self.metadata = pyarrow.parquet.read_metadata(file)
        except pyarrow.ArrowInvalid as error:
            raise UnreadableFile(f"{place} is not a whole Parquet file: {first_line(error)}") from error
        self.starts = [0, *accumulate(self.blocks())]
        self._classes = _class_names((self.metadata.metadata or {}).get(b"huggingface"))
        # Each row group's runs, or what is wrong with it.
        self._groups: dict[int, Entries | str] = {}

    def __len__(self) -> int:
        return self.metadata.num_rows

    def origin(self, index: int) -> str:
        return f"{self.place}: row {index + 1}"

    def blocks(self) -> list[int]:
        return [self.metadata.row_group(number).num_rows for number in range(self.metadata.num_row_groups)]

    def record(self, index: int) -> Record:
        import pyarrow

        number = bisect_right(self.starts, index) - 1
        if isinstance(runs := self._group(number), str):
            raise BadRecord(f"Its row group is damaged: {runs}")
        run, place = divmod(index - self.starts[number], self._run_length(number))
        row = pyarrow.ipc.open_stream(runs[run]).read_all().slice(place, 1)
        self.options.check_size(row.nbytes)
        return _record(row, self._classes, self.options)

    def column(self, name: str) -> Iterator[Any]:
        import pyarrow.parquet

        with self.content.open() as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(columns=[name], use_threads=False):
                yield from (_with_class_names(row, self._classes)[name] for row in batch.to_pylist())

    def _run_length(self, number: int) -> int:
        group = self.metadata.row_group(number)
        return max(1, min(256, RUN_BYTES * group.num_rows // max(1, group.total_byte_size)))

    def _group(self, number: int) -> Entries | str:
        import pyarrow

        if number not in self._groups:
            try:
                self._groups[number] = Entries(self.content, f"row group {number}", partial(self._runs, number))
            except (pyarrow.ArrowInvalid, OSError) as error:
                # Arrow reports some damage as a system error without a number.
                if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                    raise
                self._groups[number] = first_line(error)
        return self._groups[number]

    def _runs(self, number: int) -> Iterator[bytes]:
        import pyarrow
        import pyarrow.parquet

        length, is_large = self._run_length(number), self.metadata.row_group(number).total_byte_size > 2**24
        with self.content.open() as file, self.content.cache.one_at_a_time() if is_large else nullcontext():
            parquet = pyarrow.parquet.ParquetFile(file, metadata=self.metadata, pre_buffer=False, buffer_size=2**20)
            schema = parquet.schema_arrow.remove_metadata()
            for batch in parquet.iter_batches(length, [number], use_threads=False):
                with pyarrow.ipc.new_stream(run := pyarrow.BufferOutputStream(), schema) as writer:
                    writer.write_batch(batch)
                yield run.getvalue()
            del parquet
            pyarrow.default_memory_pool().release_unused()


def _record(row: Any, classes: dict[str, list[str]], options: Options) -> Record:
    record = _with_class_names(row.to_pylist()[0], classes)
    return {name: without_nulls(value) for name, value in record.items()} if options.rules.drops_nulls else record


def _class_names(described: bytes | None) -> dict[str, list[str]]:
    """Of the fields that the `datasets` library has written as numbers."""
    features = json.loads(described).get("info", {}).get("features", {}) if described else {}
    inner = {name: each[0] if isinstance(each, list) else each for name, each in features.items()}
    kinds = {name: each.get("feature", each) for name, each in inner.items()}
    return {
        name: kind["names"]
        for name, kind in kinds.items()
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }


def _with_class_names(record: Record, classes: dict[str, list[str]]) -> Record:
    def named(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [named(each, names) for each in value]
        return (names[value] if 0 <= value < len(names) else None) if isinstance(value, int) else value

    return record | {name: named(record[name], names) for name, names in classes.items() if name in record}


class DatasetsTable(Table):
    """A data set in memory, a `save_to_disk` folder or a hub id. Images stay bytes."""

    def __init__(self, place: Place, options: Options, loaded: Any = None) -> None:
        import datasets

        self.place, self.options = place / "rows" if loaded is None else Place("rows"), options
        self.name = place.url
        loaded = _load(place, options) if loaded is None else loaded
        self.has_splits = isinstance(loaded, dict)
        if self.has_splits:
            loaded = datasets.concatenate_datasets([loaded[split] for split in options.choose_splits(place, loaded)])
        self.classes = {name: f.names for name, f in loaded.features.items() if isinstance(f, datasets.ClassLabel)}
        self.rows = loaded.with_format("arrow")

    def __len__(self) -> int:
        return len(self.rows)

    def origin(self, index: int) -> str:
        return f"{self.name}: row {index + 1}"

    def record(self, index: int) -> Record:
        row = self.rows[index]
        self.options.check_size(row.nbytes)
        return _record(row, self.classes, self.options)

    def column(self, name: str) -> Iterator[Any]:
        for batch in self.rows.select_columns(name).iter(10_000):
            yield from (_with_class_names(row, self.classes)[name] for row in batch.to_pylist())

    def fingerprint(self) -> str:
        sample = [self.rows[index].to_pylist() for index in range(0, len(self), max(1, len(self) // 64))]
        return hashlib.sha256(repr((len(self), sample)).encode()).hexdigest()


def _load(place: Place, options: Options) -> Any:
    import datasets

    try:
        with keeping_secret(place.url):
            if any((place / name).is_file() for name in ("state.json", "dataset_dict.json")):
                return datasets.load_from_disk(private_form(place.url))
            source = options.source
            return datasets.load_dataset(private_form(place.url), source.subset, revision=source.revision)
    except (OSError, ValueError, RuntimeError) as error:
        local = "" if Path(place.url).exists() else "no such file or folder is here, and as a hub id "
        raise UsageError(f"Cannot read {place}: {local}it gives: {first_line(error)}") from error
