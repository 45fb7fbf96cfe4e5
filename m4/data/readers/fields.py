"""Finding a record's fields under the names that people give them, and its pictures where they lie."""

import base64
import binascii
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from PIL import Image

from m4.data.document import BadRecord, Picture
from m4.data.places import Place
from m4.data.readers.table import PICTURE_SUFFIXES, Options, Record, Table
from m4.errors import UsageError, suggestion

# For each role, its usual names, the likeliest first.
NAMES = {
    "image": (
        "image file_name filename filepath file_path image_path image_file img jpg png webp jpeg images path "
        "image_url url"
    ),
    "text": "text caption captions txt sentence sentences description title label content",
    "texts": "texts",
    "images": "images image file_names file_name",
    "conversations": "conversations conversation",
    "messages": "messages",
    "prompt": "prompt",
    "completion": "completion",
    "question": "question query",
    "answer": "answers answer",
    "choices": "choices options",
    "instruction": "instruction query question prompt problem input",
    "input": "input",
    "output": "output response",
    "history": "history",
    "system": "system system_prompt",
    "tools": "tools functions",
    "text_list": "text_list",
    "image_info": "image_info",
}
KNOWN = {name for names in NAMES.values() for name in names.split()}
_ANY_FILE = ("url", "path", "filename", "filepath", "file_path")
FETCH_SECONDS = 30


@lru_cache(4096)
def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def looks_like_picture(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(looks_like_picture, value))
    if isinstance(value, str):
        return value.strip().lower().partition("?")[0].endswith(PICTURE_SUFFIXES) or value.startswith("data:image/")
    return (
        isinstance(value, bytes | Path | Image.Image)
        or callable(value)
        or (isinstance(value, dict) and "bytes" in value)
    )


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("http://", "https://"))


def find_columns(records: list[Record], options: Options) -> dict[str, str]:
    """Which field plays each role, judging by a source's first records."""
    present = {field_name(name) for record in records for name in record}
    columns = {}
    for role, names in NAMES.items():
        if found := next((name for name in names.split() if name in present), None):
            columns[role] = found
    if columns.get("instruction") == "input":
        del columns["input"]
    # ChartQA's way.
    if "question" in columns and not {"answer", "output"} & columns.keys() and columns.get("text") == "label":
        columns["answer"] = columns.pop("text")
    # A sentence or a page's address may end in .png too, so a field is judged by most of its values.
    votes: Counter[str] = Counter()
    for name, value in (item for record in records for item in record.items() if item[1]):
        votes[field_name(name)] += 1 if looks_like_picture(value) else -1
    pictorial = {name for name, lead in votes.items() if lead > 0 and name != columns.get("text")}
    # img2dataset keeps the address beside what it fetched from there.
    addresses = {field_name(name) for record in records for name, value in record.items() if _is_url(value)}
    pictorial = pictorial - addresses or pictorial
    # A name may mislead: plain text has a `url` too, and pictures may be under any name.
    if columns.get("image") not in pictorial:
        if len(pictorial) == 1:
            columns["image"] = columns["images"] = pictorial.pop()
        elif pictorial and not {"image", "images"} & options.source.columns.keys():
            raise UsageError(
                f"Several fields hold pictures: {sorted(pictorial)}. Choose one with columns: {{image: NAME}}."
            )
        elif columns.get("image") in _ANY_FILE and columns.get("text") in ("text", "content"):
            del columns["image"]
    for role, name in options.source.columns.items():
        if role not in NAMES:
            raise UsageError(f"columns: {role!r} is not one of {list(NAMES)}.{suggestion(role, NAMES)}")
        if field_name(name) not in present:
            raise UsageError(f"columns: {options.source.path} has no field {name!r}. It has {sorted(present)}.")
        columns |= dict.fromkeys(("image", "images") if role in ("image", "images") else [role], field_name(name))
    return columns


class PictureFinder:
    """Turns whatever stands for a picture in one table's records into a `Picture`."""

    def __init__(self, table: Table, columns: dict[str, str], options: Options) -> None:
        self.table, self.columns, self.options = table, columns, options

    def all_in(self, value: Any) -> list[Picture]:
        values = value if isinstance(value, list) else [value]
        return [self.one(entry) for entry in values if entry is not None and entry != ""]

    def one(self, value: Any) -> Picture:
        if isinstance(value, dict):
            value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), None)
        if isinstance(value, bytes | Path | Image.Image) or callable(value):
            return Picture(value)
        if not isinstance(value, str) or "\0" in value:
            raise BadRecord(f"{value!r:.60} is neither a picture nor the path of one.")
        name = value.strip()
        if name.startswith("data:"):
            try:
                return Picture(base64.b64decode(name.partition(",")[2]))
            except (binascii.Error, ValueError):
                raise BadRecord("Its picture is not valid base64.") from None
        if "://" in name:
            if not (self.options.source.fetch_urls and name.startswith(("http://", "https://"))):
                raise BadRecord(f"Its picture is the URL {name:.100}. Download the pictures, or set fetch_urls: true.")
            return Picture(partial(self._fetch, name))
        place = self.root / name.replace("\\", "/")
        if place.is_remote:
            return Picture(partial(_read_remote, place))
        if not place.is_file():
            raise BadRecord(f"{place} does not exist.")
        return Picture(Path(place.url))

    @cached_property
    def root(self) -> Place:
        """Beside the table, or where COCO and LLaVA usually keep their pictures."""
        if self.options.source.image_root:
            return Place(os.path.expanduser(self.options.source.image_root))  # noqa: PTH111 (it may be a URL)
        here, stem = self.table.place.parent, self.table.place.name.partition(".")[0]
        folders = ["images", "Images", stem, *re.findall(r"(?:train|val|test)\d*", stem)]
        guesses = [here, *(here / name for name in folders), here.parent, *(here.parent / name for name in folders)]
        names = list(islice(self._first_paths(), 40))
        return next((guess for guess in guesses if any((guess / name).is_file() for name in names)), here)

    def _first_paths(self) -> Iterator[str]:
        nested = [self.columns.get(role) for role in ("messages", "conversations", "prompt", "image_info")]
        for name, value in ((field_name(key), value) for record in self.table.head() for key, value in record.items()):
            is_direct = name in (self.columns.get("image"), self.columns.get("images"))
            for text in _strings_in(value) if is_direct or name in nested else ():
                if "://" not in text and len(text) < 1000 and (is_direct or looks_like_picture(text)):
                    yield text.strip().replace("\\", "/")

    def _fetch(self, url: str) -> bytes:
        try:
            with urlopen(url, timeout=FETCH_SECONDS) as response:
                data = response.read(self.options.limits.max_record_bytes + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRecord(f"Cannot fetch {url:.100}: {error}") from error
        self.options.check_size(len(data))
        return data


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings_in(inner)


def _read_remote(place: Place) -> bytes:
    try:
        return place.read()
    except FileNotFoundError:
        raise BadRecord(f"{place} does not exist.") from None
