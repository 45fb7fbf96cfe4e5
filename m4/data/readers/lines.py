"""Files with a record a line: JSONL and plain text."""

import codecs
import json
from array import array
from collections.abc import Iterator
from typing import IO

from m4.data.document import BadRecord
from m4.data.places import Place
from m4.data.readers.table import Content, Options, Record, Table, UnreadableFile, decode

_START_BYTES = 2**16


def utf8_content(place: Place, options: Options) -> Content:
    content = Content(place)
    start = content.read(0, _START_BYTES)
    encoding = options.source.encoding or json.detect_encoding(start)
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        try:
            content.held = decode(content.read(), encoding).encode()
        except BadRecord as error:
            raise UnreadableFile(f"{place}: {error}") from None
        start = content.read(0, _START_BYTES)
    # Some spreadsheets on macOS still end lines with CR alone.
    if b"\r" in start[:-1] and b"\n" not in start:
        content.held = b"\n".join(content.read().splitlines())
    return content


def read_lines(file: IO[bytes], limit: int) -> Iterator[tuple[int, bytes]]:
    """Each line with where it ends. Of one above the limit, only the start is held."""
    while line := (rest := file.readline(limit + 2)):
        while len(rest) == limit + 2 and not rest.endswith(b"\n"):
            rest = file.readline(limit + 2)
        yield file.tell(), line


class LineTable(Table):
    """Holds where each record lies, not the records."""

    def __init__(self, place: Place, options: Options) -> None:
        self.place, self.options = place, options
        self.content = utf8_content(place, options)
        self.starts, self.ends, self.line_numbers = array("q"), array("q"), array("q")
        with self.content.open() as file:
            if file.read(3) != codecs.BOM_UTF8:
                file.seek(0)
            self.scan(file)

    def scan(self, file: IO[bytes]) -> None:
        start = file.tell()
        for number, (end, line) in enumerate(read_lines(file, self.options.limits.max_record_bytes), 1):
            if line.strip():
                self.note(start, end, number)
            start = end

    def note(self, start: int, end: int, line_number: int) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.line_numbers.append(line_number)

    def __len__(self) -> int:
        return len(self.starts)

    def origin(self, index: int) -> str:
        return f"{self.place}:{self.line_numbers[index]}"

    def text(self, index: int) -> str:
        self.options.check_size(self.ends[index] - self.starts[index])
        return decode(self.content.read(self.starts[index], self.ends[index]))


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
    return record
