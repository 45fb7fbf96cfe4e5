"""An image's metadata: which way is up, and doing without the rest where a decoder chokes on it."""

import io
import struct
import zlib
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

ORIENTATION = ExifTags.Base.Orientation
# What Pillow raises on bytes that it does not expect.
ODDITIES = (ValueError, SyntaxError, EOFError, struct.error, TypeError, LookupError, AttributeError, ArithmeticError)
_PNG, _JPEG, _EXIF = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"Exif\0\0"
# By EXIF's types: a byte, text, a short and a long.
_VALUE_FORMATS = {1: "B", 2: "c", 3: "H", 4: "I"}


def orientation(image: Image.Image) -> int:
    """As EXIF numbers it. An image that does not say clearly is upright."""
    with suppress(*ODDITIES):
        return _listed_in(image.info.get("exif", b"")) or _as_number(image.getexif().get(ORIENTATION))
    return 1


def without_metadata(file: Path | bytes) -> bytes | None:
    """A PNG or a JPEG with only what decides its pixels and their orientation. None for any other file."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as opened:
        if (start := opened.read(len(_PNG))) == _PNG:
            return _bare_png(start + opened.read())
        return _bare_jpeg(start + opened.read()) if start.startswith(_JPEG) else None


def _as_number(value: object) -> int:
    return next((number for number in range(2, 9) if value in (number, str(number).encode())), 1)


def _listed_in(block: bytes) -> int | None:
    """The orientation in a block of EXIF. Pillow gives up at the first damaged entry, which may come before it."""
    block = block.removeprefix(_EXIF)
    order = "<" if block.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", block, 4)
        for number in range(struct.unpack_from(f"{order}H", block, start)[0]):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", block, start + 2 + 12 * number)
            if tag == ORIENTATION and kind in _VALUE_FORMATS:
                return _as_number(struct.unpack_from(order + _VALUE_FORMATS[kind], value)[0])
    return None


def _bare_exif(block: bytes) -> bytes:
    bare = Image.Exif()
    bare[ORIENTATION] = _listed_in(block) or 1
    return bare.tobytes()


def _bare_png(file: bytes) -> bytes:
    kept, start = [_PNG], len(_PNG)
    while start < len(file):
        end, kind = start + 12 + int.from_bytes(file[start : start + 4]), file[start + 4 : start + 8]
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            kept.append(file[start:end])
        elif kind == b"eXIf":
            body = kind + _bare_exif(file[start + 8 : end - 4]).removeprefix(_EXIF)
            kept.append((len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4))
        start = end
    return b"".join(kept)


def _bare_jpeg(file: bytes) -> bytes:
    kept, start = [_JPEG], len(_JPEG)
    # Up to the first scan, each segment says how long it is.
    while start + 4 <= len(file) and file[start] == 0xFF and (marker := file[start + 1]) != 0xDA:
        end = start + 2 + int.from_bytes(file[start + 2 : start + 4])
        body = file[start + 4 : end]
        if marker == 0xE1 and body.startswith(_EXIF):
            exif = _bare_exif(body)
            kept.append(b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif)
        # JFIF's and Adobe's segments say how colours are stored.
        elif not 0xE0 <= marker <= 0xEF or (marker in (0xE0, 0xEE) and len(body) >= 12):
            kept.append(file[start:end])
        start = end
    return b"".join([*kept, file[start:]])
