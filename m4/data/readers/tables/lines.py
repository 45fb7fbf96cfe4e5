"""Files with a record a line: JSONL and plain text."""

import json
import struct
from collections.abc import Iterator
from typing import IO, Any

from m4.data.document import BadRecord
from m4.data.readers.tables.table import Options, Record, Table
from m4.data.readers.tables.text import decode, open_utf8, utf8_content
from m4.data.storage.content import Content
from m4.data.storage.places import Place

_SPAN = struct.Struct("qqq")
MAX_DEPTH = 100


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
        with open_utf8(self.content) as file:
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
        if "\0" in (text := decode(self.content.read(start, end))) and self.options.rules.refuses_nul_bytes:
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
