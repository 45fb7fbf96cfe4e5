"""Records made of several files with one name: pictures beside `.txt` files, in a folder or in a tar."""

import json
import re
import tarfile
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath

from m4.data.document import BadRecord
from m4.data.places import Place, is_litter
from m4.data.readers.fields import field_name
from m4.data.readers.lines import parse_object
from m4.data.readers.table import PICTURE_SUFFIXES, Content, Options, Record, Table, UnreadableFile, decode

_M4_MEMBER = re.compile(r"(?P<key>.+)\.(?P<position>\d+)\.(image\.\w+|text\.txt)$")


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def group_files(names: Iterable[str]) -> list[list[str]]:
    """WebDataset's key ends at a name's first dot. Where that would join pictures, it ends at the last."""
    by_first_dot = defaultdict(list)
    for name in names:
        folder, _, base = name.rpartition("/")
        m4_style = _M4_MEMBER.match(name)
        by_first_dot[m4_style["key"] if m4_style else f"{folder}/{base.partition('.')[0]}"].append(name)
    groups = []
    for group in by_first_dot.values():
        texts = sum(name.lower().endswith(".txt") for name in group)
        if any(map(_M4_MEMBER.match, group)) or (sum(map(is_picture, group)) <= 1 and texts <= 1):
            groups.append(group)
            continue
        by_last_dot = defaultdict(list)
        for name in group:
            by_last_dot[name.rpartition(".")[0]].append(name)
        groups += by_last_dot.values()
    return groups


class BundleTable(Table):
    options: Options
    groups: list[list[str]]

    @abstractmethod
    def content(self, name: str) -> bytes: ...

    @abstractmethod
    def picture(self, name: str) -> Path | Callable[[], bytes]: ...

    def __len__(self) -> int:
        return len(self.groups)

    def record(self, index: int) -> Record:
        names = self.groups[index]
        if members := [match for match in map(_M4_MEMBER.match, names) if match]:
            ordered = [match.string for match in sorted(members, key=lambda match: int(match["position"]))]
            return {
                "images": [self.picture(name) if ".image." in name else None for name in ordered],
                "texts": [None if ".image." in name else self._text(name) for name in ordered],
            }
        record: Record = {}
        for name in names:
            if name.lower().endswith(".json"):
                record |= parse_object(self._text(name))
        for role, found in (
            ("image", filter(is_picture, names)),
            ("text", (n for n in names if n.lower().endswith(".txt"))),
        ):
            first, *others = list(found) or [""]
            if others:
                raise BadRecord(f"Both {first} and {others[0]} could be its {role}.")
            if first:
                record = {key: value for key, value in record.items() if field_name(key) != role}
                record[role] = self.picture(first) if role == "image" else self._text(first)
        return record

    def _text(self, name: str) -> str:
        data = self.content(name)
        return decode(data, self.options.source.encoding or json.detect_encoding(data)).replace("\r\n", "\n")


class FolderTable(BundleTable):
    def __init__(self, folder: Place, names: list[str], options: Options) -> None:
        self.folder, self.place, self.options = folder, folder / "files", options
        self.groups = [
            group for group in group_files(names) if any(is_picture(name) or _is_caption(name) for name in group)
        ]

    def origin(self, index: int) -> str:
        return str(self.folder / self.groups[index][0])

    def content(self, name: str) -> bytes:
        self.options.check_size((self.folder / name).size())
        return (self.folder / name).read()

    def picture(self, name: str) -> Path | Callable[[], bytes]:
        return partial(self.content, name) if self.folder.is_remote else Path(self.folder.url, name)


def _is_caption(name: str) -> bool:
    path = PurePosixPath(name.lower())
    return path.suffix == ".txt" and path.stem not in ("readme", "license", "licence", "copying")


class TarTable(BundleTable):
    """Members are read where they lie in the archive. Nothing is unpacked."""

    def __init__(self, place: Place, options: Options) -> None:
        self.place, self.options, self.archive = place, options, Content(place)
        self.spans: dict[str, tuple[int, int]] = {}
        self.damage = ""
        size = self.archive.size()
        with self.archive.open() as file:
            try:
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    while member := tar.next():
                        if member.isfile() and not is_litter(member.name) and member.offset_data + member.size <= size:
                            # Tars that were joined may use a name twice.
                            name = member.name
                            while name in self.spans:
                                name = f"again/{name}"
                            self.spans[name] = member.offset_data, member.size
                    if self.archive.read(tar.offset, tar.offset + 512) != bytes(512):
                        self.damage = "its end is missing or garbled"
            except tarfile.TarError as error:
                if not self.spans:
                    raise UnreadableFile(f"{place} is not a tar archive: {error}.") from error
                self.damage = str(error)
        self.groups = group_files(self.spans) + ([[]] if self.damage else [])

    def origin(self, index: int) -> str:
        return f"{self.place}: {self.groups[index][0] if self.groups[index] else 'the end'}"

    def record(self, index: int) -> Record:
        if not self.groups[index]:
            raise BadRecord(f"The archive is damaged ({self.damage}); any records after this point are lost.")
        return super().record(index)

    def content(self, name: str) -> bytes:
        return self.picture(name)()

    def picture(self, name: str) -> Callable[[], bytes]:
        start, size = self.spans[name]
        self.options.check_size(size)
        return partial(self.archive.read, start, start + size)
