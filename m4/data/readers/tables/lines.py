"""Files with a record a line: JSONL and plain text."""

import codecs
import io
import json
import struct
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from m4.data.document import BadRecord
from m4.data.readers.tables.table import Options, Record, Table, UnreadableFile, decode, not_text, unpacked
from m4.data.storage.content import Content
from m4.data.storage.places import Place

_START_BYTES = 2**16
_SPAN = struct.Struct("qqq")
MAX_DEPTH = 100


def utf8_content(place: Place, options: Options) -> Content:
    content = unpacked(place, options)
    encoding = options.source.encoding or json.detect_encoding(content.read(0, _START_BYTES))
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        content = content.derived(encoding, partial(_recode, place, content, encoding, ""))
    start = content.read(0, _START_BYTES)
    # Some spreadsheets on macOS still end lines with CR alone.
    if b"\r" in start[:-1] and b"\n" not in start:
        content = content.derived("line ends", partial(_recode, place, content, "utf-8", None))
    return content


def _recode(place: Place, content: Content, encoding: str, newline: str | None, out: IO[bytes]) -> None:
    # Bytes that are not UTF-8 spoil only their own record, later.
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    try:
        with io.TextIOWrapper(content.open(), encoding, errors, newline) as text:
            out.writelines(part.encode(errors=errors) for part in iter(partial(text.read, 2**20), ""))
    except UnicodeDecodeError as error:
        raise UnreadableFile(f"{place}: {not_text(error, encoding)}") from None


def read_lines(file: IO[bytes], limit: int) -> Iterator[tuple[int, bytes]]:
    """Each line with where it ends. Of one above the limit, only the start is held."""
    while line := (rest := file.readline(limit + 2)):
        while len(rest) == limit + 2 and not rest.endswith(b"\n"):
            rest = file.readline(limit + 2)
        yield file.tell(), line


class LineTable(Table):
    """Its index has where each record starts and ends, and its line's number."""

    content: Content

    def __init__(self, place: Place, options: Options) -> None:
        self.place, self.options = place, options
        self.content = utf8_content(place, options)
        with self.content.open() as file:
            file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
            start = self.read_header(file)

        def write_index(out: IO[bytes]) -> None:
            with self.content.open() as file:
                file.seek(start)
                out.writelines(_SPAN.pack(*span) for span in self.spans(file))

        self._index = self.content.derived(
            f"{type(self).__name__} {start} {self.options.limits.max_record_bytes}", write_index
        )
        self._length = self._index.size // _SPAN.size

    def read_header(self, file: IO[bytes]) -> int:
        """Returns where the records begin."""
        return file.tell()

    def spans(self, file: IO[bytes]) -> Iterator[tuple[int, int, int]]:
        start = file.tell()
        for number, (end, line) in enumerate(read_lines(file, self.options.limits.max_record_bytes), 1):
            if line.strip():
                yield start, end, number
            start = end

    def __len__(self) -> int:
        return self._length

    def origin(self, index: int) -> str:
        return f"{self.place}:{self._span(index)[2]}"

    def text(self, index: int) -> str:
        start, end, _ = self._span(index)
        self.options.check_size(end - start)
        if "\0" in (text := decode(self.content.read(start, end))) and self.options.data_version >= 3:
            raise BadRecord("It has a NUL byte, which is no part of text.")
        return text

    def _span(self, index: int) -> tuple[int, ...]:
        return _SPAN.unpack(self._index.read(index * _SPAN.size, (index + 1) * _SPAN.size))


class TextTable(LineTable):
    def record(self, index: int) -> Record:
        return {"text": self.text(index).rstrip("\r\n")}


class JsonLinesTable(LineTable):
    def record(self, index: int) -> Record:
        return parse_object(self.text(index))


def parse_object(text: str) -> Record:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"It is not valid JSON: {getattr(error, 'msg', error)}.") from None
    if not isinstance(record, dict):
        raise BadRecord(f"It is a JSON {type(record).__name__}, not an object.")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(record):
        raise BadRecord(f"It is nested more than {MAX_DEPTH} levels deep.")
    return record


def _is_too_deep(record: Record) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
