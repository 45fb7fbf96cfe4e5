"""From a file's bytes to text: in the source's encoding, or else in UTF-8 or what a byte order mark says."""

import codecs
import io
import json
from functools import partial
from typing import IO

from m4.data.document import BadRecord
from m4.data.readers.tables.table import Options, UnreadableFile, unpacked
from m4.data.storage.content import Content
from m4.data.storage.places import Place

_START_BYTES = 2**16


def encoding_of(start: bytes, options: Options) -> str:
    return options.source.encoding or json.detect_encoding(start)


def decode(data: bytes, encoding: str = "utf-8") -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise BadRecord(not_text(error, encoding)) from None


def not_text(error: UnicodeDecodeError, encoding: str) -> str:
    return (
        f"It is not {encoding} text (byte 0x{error.object[error.start]:02x}). Save the file as UTF-8, or set the "
        "source's encoding, as in cp1252."
    )


def utf8_content(place: Place, options: Options) -> Content:
    """Records are found by their bytes' places, so a file in any other encoding is recoded once."""
    content = unpacked(place, options)
    encoding = encoding_of(content.read(0, _START_BYTES), options)
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        content = content.derived(encoding, partial(_recode, place, content, encoding, ""))
    start = content.read(0, _START_BYTES)
    # Some spreadsheets on macOS still end lines with CR alone.
    if b"\r" in start[:-1] and b"\n" not in start:
        content = content.derived("line ends", partial(_recode, place, content, "utf-8", None))
    return content


def open_utf8(content: Content) -> IO[bytes]:
    """After its byte order mark, if it has one."""
    file = content.open()
    file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
    return file


def _recode(place: Place, content: Content, encoding: str, newline: str | None, out: IO[bytes]) -> None:
    # Bytes that are not UTF-8 spoil only their own record, later.
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    try:
        with io.TextIOWrapper(content.open(), encoding, errors, newline) as text:
            out.writelines(part.encode(errors=errors) for part in iter(partial(text.read, 2**20), ""))
    except UnicodeDecodeError as error:
        raise UnreadableFile(f"{place}: {not_text(error, encoding)}") from None
