"""Parquet files, and data sets of the `datasets` library."""

import hashlib
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from m4.data.document import BadRecord
from m4.data.places import Place
from m4.data.readers.table import Options, Record, Table, UnreadableFile
from m4.errors import UsageError, first_line


@dataclass
class _RowGroup:
    rows: Any = None
    error: str = ""


class ParquetTable(Table):
    """Holds only the row groups that are being read."""

    def __init__(self, place: Place, options: Options) -> None:
        import pyarrow
        import pyarrow.parquet

        self.place, self.options = place, options
        try:
            with place.open() as file:
                self.metadata = pyarrow.parquet.read_metadata(file)
        except pyarrow.ArrowInvalid as error:
            raise UnreadableFile(f"{place} is not a whole Parquet file: {first_line(error)}") from error
        self.starts = [0, *accumulate(self.blocks())]
        self._groups: WeakValueDictionary[int, _RowGroup] = WeakValueDictionary()
        self._latest: _RowGroup | None = None

    def __len__(self) -> int:
        return self.metadata.num_rows

    def origin(self, index: int) -> str:
        return f"{self.place}: row {index + 1}"

    def blocks(self) -> list[int]:
        return [self.metadata.row_group(number).num_rows for number in range(self.metadata.num_row_groups)]

    def hold(self, index: int) -> _RowGroup:
        number = bisect_right(self.starts, index) - 1
        self._latest = self._groups[number] = self._groups.get(number) or self._read(number)
        return self._latest

    def record(self, index: int) -> Record:
        group = self.hold(index)
        if group.error:
            raise BadRecord(f"Its row group is damaged: {group.error}")
        row = group.rows.slice(index - self.starts[bisect_right(self.starts, index) - 1], 1)
        self.options.check_size(row.nbytes)
        return row.to_pylist()[0]

    def _read(self, number: int) -> _RowGroup:
        import pyarrow
        import pyarrow.parquet

        try:
            with self.place.open() as file:
                parquet = pyarrow.parquet.ParquetFile(file, metadata=self.metadata, pre_buffer=False)
                return _RowGroup(parquet.read_row_group(number, use_threads=False))
        except pyarrow.ArrowInvalid as error:
            return _RowGroup(error=first_line(error))


class DatasetsTable(Table):
    """A data set in memory, a `save_to_disk` folder or a hub id. Pictures stay bytes."""

    def __init__(self, place: Place, options: Options, loaded: Any = None) -> None:
        import datasets

        self.place, self.options = place / "rows" if loaded is None else Place("rows"), options
        self.name = place.url
        loaded = _load(place, options) if loaded is None else loaded
        if isinstance(loaded, dict):
            loaded = datasets.concatenate_datasets([loaded[split] for split in options.choose_splits(place, loaded)])
        self.classes = {name: f for name, f in loaded.features.items() if isinstance(f, datasets.ClassLabel)}
        self.rows = loaded.with_format("arrow")

    def __len__(self) -> int:
        return len(self.rows)

    def origin(self, index: int) -> str:
        return f"{self.name}: row {index + 1}"

    def record(self, index: int) -> Record:
        row = self.rows[index]
        self.options.check_size(row.nbytes)
        record = row.to_pylist()[0]
        for name, classes in self.classes.items():
            record[name] = classes.int2str(record[name]) if record[name] not in (None, -1) else None
        return record

    def fingerprint(self) -> str:
        sample = [self.rows[index].to_pylist() for index in range(0, len(self), max(1, len(self) // 64))]
        return hashlib.sha256(repr((len(self), sample)).encode()).hexdigest()


def _load(place: Place, options: Options) -> Any:
    import datasets

    try:
        if any((place / name).is_file() for name in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(place.url)
        return datasets.load_dataset(place.url, options.source.subset)
    except (OSError, ValueError, RuntimeError) as error:
        local = "" if Path(place.url).exists() else "no such file or folder is here, and as a hub id "
        raise UsageError(f"Cannot read {place}: {local}it gives: {first_line(error)}") from error
