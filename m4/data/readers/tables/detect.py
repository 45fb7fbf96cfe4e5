"""Which files of a path hold the data, and what kind of table each is."""

import re
import zlib
from collections.abc import Callable

from m4.data.readers.tables.arrow import ParquetTable
from m4.data.readers.tables.bundles import TarTable, is_image
from m4.data.readers.tables.delimited import DelimitedTable, find_header
from m4.data.readers.tables.json_file import JsonTable
from m4.data.readers.tables.lines import JsonLinesTable, TextTable
from m4.data.readers.tables.table import Options, Table
from m4.data.readers.tables.text import encoding_of
from m4.data.storage.places import Place
from m4.errors import UsageError

TABLES: dict[str, Callable[[Place, Options], Table]] = {
    "tar": TarTable,
    "parquet": ParquetTable,
    "jsonl": JsonLinesTable,
    "csv": DelimitedTable,
    "json": JsonTable,
    "txt": TextTable,
}
# In the order in which they are preferred: img2dataset leaves a Parquet and a JSON file beside each tar.
SUFFIXES = {
    ".tar": "tar",
    ".tgz": "tar",
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".txt": "txt",
}
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "metadata.tsv")
# Files that describe a data set or repeat it, and those of COCO's that hold no captions.
_COMPANION = re.compile(
    r"^_|^dataset_infos?\.json$|^(state|sizes)\.json$|[._-](meta|stats|questions)\.json$|^(instances|person_keypoints|stuff|panoptic)_"
)
_HEAD_BYTES = 2**16


def kind_of(place: Place, options: Options) -> str:
    """By the content first; the suffix decides only what the content leaves open."""
    head = options.content_of(place).read(0, _HEAD_BYTES)
    if head.startswith(b"\x1f\x8b"):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        except zlib.error as error:
            raise UsageError(f"{place} cannot be decompressed: {error}") from error
    if head[257:262] == b"ustar":
        return "tar"
    if head.startswith(b"PAR1"):
        return "parquet"
    by_suffix = SUFFIXES.get(place.suffix)
    text = head.decode(encoding_of(head, options), errors="replace").strip()
    if by_suffix in ("tar", "parquet") or not text:
        return by_suffix or "txt"
    # In a file that is named and begins as text, a NUL spoils only its own record.
    is_binary = "\0" in (text.partition("\n")[0] if by_suffix else text)
    if is_binary or is_image(place.name) or head.startswith(b"PK\x03\x04"):
        raise UsageError(f"{place} is not a table, a tar or text. Name the folder, or the file that lists the data.")
    lines = text.splitlines()[:20]
    if re.match(r'\{\s*"|\[\s*\{', text):
        several = len(lines) > 1 and any(line.startswith('{"') and line.rstrip().endswith("}") for line in lines)
        return "jsonl" if text[0] == "{" and (several or by_suffix == "jsonl") else "json"
    if by_suffix in (None, "txt"):
        return "csv" if find_header(lines, options.source.columns.values())[2] > 1 else "txt"
    return by_suffix


def has_sidecars(names: list[str]) -> bool:
    """Whether images have their captions in files beside them."""
    stems = {name.rpartition(".")[0] for name in names if is_image(name)}
    captions = (name for name in names if name.lower().endswith((".txt", ".json")))
    return any(name.rpartition(".")[0] in stems or ".text." in name for name in captions)


def tables_among(folder: Place, names: list[str], options: Options) -> list[Place]:
    """The files of the one kind that a folder's data is in; none if it is in sidecars."""
    candidates = [folder / name for name in names if not is_image(name)]
    metadata = [place for place in candidates if place.name.lower() in METADATA]
    if not metadata and has_sidecars(names):
        return []
    for kind in dict.fromkeys(SUFFIXES.values()):
        if found := [place for place in metadata or candidates if SUFFIXES.get(place.suffix) == kind]:
            if kind == "txt" and any(map(is_image, names)):
                found = [place for place in found if "caption" in place.name.lower()]
            if kind == "json" and options.rules.chooses_files:
                found = [place for place in found if not _COMPANION.search(place.name)] or found
            if options.prompts:
                # Answers that were written into this folder are no data.
                found = [place for place in found if options.content_of(place).read(0, 10) not in (b"", b'{"origin":')]
            if found:
                return found
    if options.prompts and any(map(is_image, names)):
        return []
    raise UsageError(
        f"{folder} holds no data that can be read: no metadata.csv or .jsonl, captions in .txt files beside the "
        "images, tars, Parquet, CSV, JSON or text."
    )
