"""Opening a data source, whatever its format."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from m4.data.dataset import Dataset, Shard
from m4.data.document import BadRecord, Document
from m4.data.places import Place, expand, fingerprint
from m4.data.readers import detect
from m4.data.readers.arrow import DatasetsTable
from m4.data.readers.bundles import FolderTable
from m4.data.readers.fields import PictureFinder, find_columns
from m4.data.readers.memory import RecordsTable, fingerprint_of
from m4.data.readers.prompts import read_prompt, with_answers
from m4.data.readers.schemas import SCHEMAS, detect_schema
from m4.data.readers.shapes import open_shapes
from m4.data.readers.shards import ListShard, RecordShard, UnreadableShard
from m4.data.readers.table import Options, Record, Table, UnreadableFile
from m4.data.settings import IN_MEMORY, DataSettings, InMemory, Limits, SourceSettings
from m4.errors import UsageError, suggestion

Reader = Callable[[str], Sequence[Document]]
_REGISTERED: dict[str, Reader] = {}
# Other names for formats; None leaves it to detection.
_ALIASES = {"tsv": "csv", "webdataset": "tar", "obelics": "interleaved", "trl": None, "imagefolder": None}
_ALIASES |= dict.fromkeys(("coco", "karpathy", "vqav2"), "json")


def register_reader(format: str, reader: Reader) -> None:
    """Let sources say `format:` this. The reader is given each file or folder that `path` names.

    It returns a list of documents, or any sequence that reads them on demand and may raise `BadRecord`.
    """
    if format in (*detect.TABLES, *SCHEMAS, *_ALIASES, "sidecars", "datasets"):
        raise UsageError(f"{format!r} is a built-in format. Choose another name.")
    _REGISTERED[format] = reader


def open_dataset(
    source: SourceSettings, limits: Limits | None = None, default_split: str = "train", *, prompts: bool = False
) -> Dataset:
    """With `prompts`, tables give their records' prompts, and a folder may hold pictures alone."""
    if source.path.startswith("builtin:"):
        return open_shapes(source.path)
    if isinstance(source.path, InMemory) and _holds_documents(documents := source.path.records):
        return Dataset("documents", [partial(ListShard, source.path, documents)], partial(fingerprint_of, documents))
    options = Options(source, limits or Limits(), default_split, prompts)
    for entry_point in entry_points(group="m4.readers", name=source.format or ""):
        _REGISTERED.setdefault(entry_point.name, entry_point.load())
    if source.format in _REGISTERED:
        return _registered(source)
    asked = [_ALIASES.get(part, part) for part in (source.format or "").split("/") if part]
    kinds = (*detect.TABLES, "sidecars", "datasets")
    if unknown := [part for part in asked if part not in (*kinds, *SCHEMAS, None)]:
        known = [*kinds, *SCHEMAS, *_ALIASES, *_REGISTERED]
        raise UsageError(f"Unknown format {unknown[0]!r}.{suggestion(str(unknown[0]), known)} The formats are {known}.")
    kind, openers, identify = _tables(options, next((part for part in asked if part in kinds), None))

    first, records = _first_records(openers, source.path)
    columns = find_columns(records, options)
    columns = with_answers(columns) if prompts else columns
    schema = next((part for part in asked if part in SCHEMAS), None)
    schema = schema or detect_schema(records, columns, source.columns, source.path)
    read = partial(read_prompt, schema) if prompts else SCHEMAS[schema]
    opened = {first[0]: first[1]}

    def shard(index: int) -> Shard:
        try:
            table = opened.pop(index) if index in opened else openers[index]()
        except UnreadableFile as error:
            return UnreadableShard(f"{source.path}: file {index + 1}", str(error))
        return RecordShard(table, read, columns, PictureFinder(table, columns.get("image"), options))

    name = getattr(first[1], "layout", "") or f"{kind}/{schema}"
    return Dataset(name, [partial(shard, index) for index in range(len(openers))], identify)


def open_sources(data: DataSettings) -> tuple[list[Dataset], list[Dataset]]:
    """A run's training and validation sets."""
    train = [open_dataset(source, data) for source in data.train]
    return train, [open_dataset(source, data, "validation") for source in data.validation]


def _tables(options: Options, kind: str | None) -> tuple[str, list[Callable[[], Table]], Callable[[], str]]:
    """The kind of a source's tables, a way to open each, and a way to take their fingerprint."""
    path = options.source.path
    if path.startswith(IN_MEMORY):
        held = _in_memory(path, options)
        return "memory", [lambda: held], held.fingerprint
    places = expand(path)
    saved = len(places) == 1 and any((places[0] / name).is_file() for name in ("state.json", "dataset_dict.json"))
    on_hub = not places and re.fullmatch(r"[\w-]+/[\w.-]+", path) and not Path(path).parent.exists()
    if kind == "datasets" or saved or (on_hub and Place(path).suffix not in detect.SUFFIXES):
        table = DatasetsTable(Place(path), options)
        return "datasets", [lambda: table], table.fingerprint
    if not places:
        raise UsageError(f"There is no data at {path}: no such file or folder.")

    files: list[Place] = []
    folders: list[tuple[Place, list[str]]] = []
    for place in places:
        # A pattern on a server is taken to name files, to spare a request for each.
        if (place.is_remote and len(places) > 1) or not place.is_dir():
            files.append(place)
        elif metadata := [place / name for name in detect.METADATA if (place / name).is_file() and kind != "sidecars"]:
            files.append(metadata[0])
        else:
            names = detect.wanted_split(place, place.walk(), options)
            tables = [] if kind == "sidecars" else detect.tables_among(place, names, options)
            files += tables
            folders += [] if tables else [(place, names)]
    if folders:
        if files:
            raise UsageError(f"{path} names data of several formats. Make each a source of its own.")
        openers: list[Callable[[], Table]] = [partial(FolderTable, *folder, options) for folder in folders]
        return "sidecars", openers, lambda: fingerprint([place / name for place, names in folders for name in names])
    kind = kind or detect.kind_of(files[0], options)
    return kind, [partial(detect.TABLES[kind], file, options) for file in files], partial(fingerprint, files)


def _holds_documents(records: Any) -> bool:
    return isinstance(records, Sequence) and len(records) > 0 and isinstance(records[0], Document)


def _in_memory(path: str, options: Options) -> DatasetsTable | RecordsTable:
    if not isinstance(path, InMemory):
        raise UsageError(f"The source {path} was given from Python. Give it to m4.train again, or name a path instead.")
    records = path.records
    if isinstance(records, dict):
        splits = options.choose_splits(Place(path), records)
        records = records[splits[0]] if len(splits) == 1 else records
    # Read as Arrow, a data set would lose its transform.
    if type(records).__module__.startswith("datasets.") and getattr(records, "format", {}).get("type") != "custom":
        return DatasetsTable(Place(path), options, records)
    return RecordsTable(path, records)


def _first_records(openers: list[Callable[[], Table]], path: str) -> tuple[tuple[int, Table], list[Record]]:
    """The first table that has readable records, and some of them."""
    problem = "it has no records"
    for index, opener in enumerate(openers[:10]):
        try:
            table = opener()
            if records := list(table.head(200)):
                return (index, table), records
            if len(table):
                table.record(0)
        except UnreadableFile as error:
            problem = str(error)
        except BadRecord as error:
            problem = f"{table.origin(0)}: {error}"
    raise UsageError(f"Cannot use {path}: {problem}")


def _registered(source: SourceSettings) -> Dataset:
    format, places = str(source.format), expand(source.path)
    names = [place.url for place in places] or [source.path]

    def identify() -> str:
        files = [file for p in places for file in ([p / name for name in p.walk()] if p.is_dir() else [p])]
        return fingerprint(files) if files else source.path

    return Dataset(
        format, [partial(lambda name: ListShard(name, _REGISTERED[format](name)), n) for n in names], identify
    )
