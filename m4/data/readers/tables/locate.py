"""From a source's path to its tables."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, constants

from m4.data.readers.tables import detect, splits
from m4.data.readers.tables.arrow import DatasetsTable
from m4.data.readers.tables.bundles import FolderTable, is_image
from m4.data.readers.tables.memory import RecordsTable, whole_hash_of
from m4.data.readers.tables.table import Options, Table
from m4.data.source import IN_MEMORY, InMemory
from m4.data.storage.fingerprints import fingerprint
from m4.data.storage.places import Place, expand, is_litter
from m4.errors import UsageError
from m4.hub.client import retried
from m4.urls import Url


@dataclass(frozen=True)
class Located:
    kind: str
    openers: list[Callable[[], Table]]
    fingerprint: Callable[[], str]
    # Every file that is read, but for the images that tables name.
    files: list[Place] = field(default_factory=list)
    # Whether the files were chosen as one split's.
    is_split: bool = False
    # Of a source that has no files.
    whole_hash: Callable[[], str] | None = None


def locate(options: Options, kind: str | None) -> Located:
    source, path = options.source, options.source.path
    if path.startswith(IN_MEMORY):
        return _in_memory(path, options)
    places = expand(path)
    is_folder = len(places) == 1 and places[0].is_dir()
    saved = is_folder and any((places[0] / name).is_file() for name in ("state.json", "dataset_dict.json"))
    on_hub = not places and re.fullmatch(r"[\w-]+/[\w.-]+", path) and not Path(path).parent.exists()
    on_hub = on_hub and Place(path).suffix not in detect.SUFFIXES
    if source.revision and not on_hub:
        raise UsageError(f"revision is for a data set on the hub, which {path} is not.")
    if on_hub and kind != "datasets" and (found := _on_the_hub(options, kind)):
        return found
    if kind == "datasets" or saved or on_hub:
        table = DatasetsTable(Place(path), options)
        return Located("datasets", [lambda: table], table.fingerprint, whole_hash=_hasher(table))
    if not places:
        raise UsageError(f"There is no data at {Place(path)}: no such file or folder.")
    if len(places) > 1 and options.rules.chooses_files:
        # They are chosen among by name, before any server is asked.
        places, is_split = _chosen_among(places, options)
        options = replace(options, source=source.model_copy(update={"subset": None}))
    else:
        is_split = False
        if source.subset and not is_folder and options.rules.chooses_files:
            splits.of_subset(places[0].parent, [places[0].name], source.subset)

    files: list[Place] = []
    folders: list[tuple[Place, list[str]]] = []
    for place in places:
        # A pattern on a server is taken to name files, to spare a request for each.
        if not is_folder and (place.is_remote or not place.is_dir()):
            files.append(place)
        elif metadata := [place / name for name in detect.METADATA if kind != "sidecars" and (place / name).is_file()]:
            files.append(metadata[0])
        else:
            tables, names, chose = _in_folder(place, place.walk(), options, kind)
            files, is_split = files + tables, is_split or chose
            folders += [] if tables else [(place, names)]
    if not folders:
        return _of_files(files, options, kind, is_split)
    if files:
        raise UsageError(f"{path} names data of several formats. Make each a source of its own.")
    files = [place / name for place, names in folders for name in names]
    openers: list[Callable[[], Table]] = [partial(FolderTable, *folder, options) for folder in folders]
    return Located("sidecars", openers, partial(fingerprint, files, options.content_of), files, is_split)


def _of_files(files: list[Place], options: Options, kind: str | None, is_split: bool) -> Located:
    kind = kind or detect.kind_of(files[0], options)
    openers: list[Callable[[], Table]] = [partial(detect.TABLES[kind], file, options) for file in files]
    return Located(kind, openers, partial(fingerprint, files, options.content_of), files, is_split)


def _chosen_among(places: list[Place], options: Options) -> tuple[list[Place], bool]:
    """Of what a pattern names. The part of their paths that they share says nothing."""
    root = os.path.commonprefix([str(place) for place in places]).rpartition("/")[0]  # noqa: RUF071
    shown = {str(place).removeprefix(root).lstrip("/"): place for place in places}
    are_tables = not any(map(is_image, shown))
    places = [shown[name] for name in splits.of_subset(Place(root), list(shown), options.source.subset)]
    # A query may name the split. No message has these names.
    urls = (Url(place.url).without_credentials() if place.is_remote else place.url for place in places)
    named = {url.removeprefix(root).lstrip("/"): place for url, place in zip(urls, places, strict=True)}
    names, is_split = splits.of_split(Place(options.source.path), list(named), options, are_tables=are_tables)
    return [named[name] for name in names], is_split


def _in_folder(
    folder: Place, names: list[str], options: Options, kind: str | None
) -> tuple[list[Place], list[str], bool]:
    """Its tables, or else the names of its sidecars, and whether those were chosen as one split's."""

    def tables_among(names: list[str]) -> list[Place]:
        return [] if kind == "sidecars" else detect.tables_among(folder, names, options)

    if not options.rules.chooses_files:
        names = splits.of_split_by_plain_names(folder, names, options)
        return tables_among(names), names, True
    if declared := splits.declared_files(folder, names, options):
        return tables_among(declared), declared, True
    names = splits.of_subset(folder, names, options.source.subset)
    tables = {(folder / name): name for name in names if not is_image(name)}
    if found := tables_among(names):
        chosen, is_split = splits.of_split(folder, [tables[place] for place in found], options, are_tables=True)
        return [folder / name for name in chosen], chosen, is_split
    # A README is no reason to see a training split.
    names = [name for name in names if "/" in name or not name.lower().startswith(("readme", "licen"))]
    return [], *splits.of_split(folder, names, options, are_tables=False)


def _on_the_hub(options: Options, kind: str | None) -> Located | None:
    """None leaves it to the `datasets` library, which unpacks archives and has a cache of its own for offline use."""
    repo, revision = options.source.path, options.source.revision
    if not options.rules.chooses_files or constants.HF_HUB_OFFLINE:
        return None
    try:
        info = retried(repo, revision, lambda: HfApi().dataset_info(repo, revision=revision))
    except UsageError as error:
        raise type(error)(f"There is no file or folder {repo} here. {error}") from error
    folder = Place(f"{constants.ENDPOINT}/datasets/{repo}/resolve/{info.sha}")
    names = sorted(entry.rfilename for entry in info.siblings or () if not is_litter(entry.rfilename))
    if any(name.endswith((".zip", ".arrow")) for name in names) or not any(
        Place(name).suffix in detect.SUFFIXES for name in names
    ):
        return None
    tables, _, is_split = _in_folder(folder, names, options, kind)
    files = [folder / quote(table.url.removeprefix(f"{folder.url}/")) for table in tables]
    return _of_files(files, options, kind, is_split) if files else None


def _in_memory(path: str, options: Options) -> Located:
    if not isinstance(path, InMemory):
        raise UsageError(f"The source {path} was given from Python. Give it to m4.train again, or name a path instead.")
    records, is_split = path.records, isinstance(path.records, dict)
    if is_split:
        chosen = options.choose_splits(Place(path), records)
        records = records[chosen[0]] if len(chosen) == 1 else records
    # Read as Arrow, a data set would lose its transform.
    is_arrow = (
        type(records).__module__.startswith("datasets.") and getattr(records, "format", {}).get("type") != "custom"
    )
    table = DatasetsTable(Place(path), options, records) if is_arrow else RecordsTable(path, records)
    return Located("memory", [lambda: table], table.fingerprint, is_split=is_split, whole_hash=_hasher(table))


def _hasher(table: DatasetsTable | RecordsTable) -> Callable[[], str]:
    if isinstance(table, DatasetsTable):
        return partial(whole_hash_of, table.rows, is_lazy=False)
    return partial(whole_hash_of, table.records)
