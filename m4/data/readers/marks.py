"""Telling sources apart by what their own files do not show: the images that they name, and unsigned URLs."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from PIL import Image

from m4.data.document import BadRecord, Document
from m4.data.readers.records.finder import ImageFinder
from m4.data.readers.tables.memory import HASHED_RECORDS, hash_of
from m4.data.readers.tables.table import IMAGE_SUFFIXES, Record, Table, UnreadableFile
from m4.data.storage.places import Place
from m4.errors import is_passing
from m4.urls import Url, each_string, is_url, urls_among

MARKED_RECORDS, MARKED_REMOTE_RECORDS = 1024, 16
MARKED_TABLES, MARKED_FILES_OF_A_RECORD = 4, 4
# From each end of a file.
MARKED_BYTES = 2**16
# Records are read in so many runs, since a table may have to unpack a block to give one.
RUNS = 16
Openers = Sequence[Callable[[], Table]]


def image_marks(openers: Openers, finder_for: Callable[[Table], ImageFinder]) -> list[str]:
    """For a sample of the records, a short hash of the files that each names. It is empty if there is none to read."""
    marks = []
    for table, share in _some_tables(openers, MARKED_TABLES):
        finder = finder_for(table)
        count = MARKED_REMOTE_RECORDS if finder.root.is_remote else MARKED_RECORDS
        for index in _spread(len(table), int(count * share)):
            marks += [_mark(finder.root / name for name in finder.names_in(_record(table, index)))]
    return marks if any(marks) else []


def document_marks(documents: Sequence[Document]) -> list[str]:
    """The same, for a program's own documents."""

    def files(index: int) -> Iterator[Place]:
        with suppress(BadRecord):
            sources = (image.source for image in documents[index].images)
            yield from (Place(os.fspath(source)) for source in sources if isinstance(source, Path))

    count = MARKED_RECORDS if isinstance(documents, list | tuple) else MARKED_REMOTE_RECORDS
    marks = [_mark(files(index)) for index in _spread(len(documents), count)]
    return marks if any(marks) else []


def embed_images(records: list[Record]) -> bool:
    """Then the table's own content tells, and its records are costly to read."""

    def embeds(value: object) -> bool:
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return isinstance(value, bytes | Image.Image) or any(map(embeds, inner))

    return 2 * sum(map(embeds, records)) > len(records)


def has_signed_urls(records: list[Record]) -> bool:
    return any(url.has_secret for _, url in urls_among(records))


def unsigned_hash(openers: Openers) -> str:
    """Of a sample of the records. It stays the same when the signatures of their URLs are renewed."""

    def unsigned(text: str) -> str:
        return Url(text).without_credentials() if is_url(text) else text

    def values() -> Iterator[object]:
        yield len(openers)
        for table, share in _some_tables(openers, RUNS):
            yield len(table)
            for index in _spread(len(table), int(HASHED_RECORDS * share)):
                yield each_string(_record(table, index), unsigned)

    return hash_of(values())


def _some_tables(openers: Openers, most: int) -> Iterator[tuple[Table, float]]:
    """Each with its share of the sample."""
    chosen = openers[:: -(-len(openers) // most)]
    for opener in chosen:
        with suppress(UnreadableFile):
            yield opener(), 1 / len(chosen)


def _spread(length: int, count: int) -> Sequence[int]:
    if length <= count:
        return range(length)
    runs = min(RUNS, count)
    return [run * length // runs + offset for run in range(runs) for offset in range(count // runs)]


def _record(table: Table, index: int) -> Record:
    with suppress(BadRecord):
        return table.record(index)
    return {}


def _mark(places: Iterable[Place]) -> str:
    """A file that is missing or no image makes a bad record, and may be mended before the run goes on."""
    digest, found = hashlib.sha256(), False
    try:
        for place in islice(places, MARKED_FILES_OF_A_RECORD):
            frames = place.walk() if not place.suffix and place.is_dir() else []
            with (place / frames[0] if frames else place).open() as file:
                if place.suffix in IMAGE_SUFFIXES:
                    _check_header(file)
                size = file.seek(0, io.SEEK_END)
                digest.update(b"%d" % size)
                for start in (0, max(0, size - MARKED_BYTES)):
                    file.seek(start)
                    digest.update(file.read(MARKED_BYTES))
            found = True
    except (OSError, ValueError) as error:
        if is_passing(error):
            raise
        return ""
    return digest.hexdigest()[:8] if found else ""


def _check_header(file: IO[bytes]) -> None:
    Image.init()
    head = file.read(16)
    if len(head) < 16 or not any(accepts and accepts(head) for _, accepts in Image.OPEN.values()):
        raise ValueError("It is not an image.")
