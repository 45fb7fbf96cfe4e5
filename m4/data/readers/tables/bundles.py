"""Records made of several files with one name: images beside `.txt` files, in a folder or in a tar."""

import json
import re
import tarfile
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from m4.data.document import BadRecord, named
from m4.data.readers.records.fields import field_name
from m4.data.readers.tables.lines import parse_object
from m4.data.readers.tables.table import IMAGE_SUFFIXES, Options, Record, Table, UnreadableFile, unpacked
from m4.data.readers.tables.text import decode, encoding_of
from m4.data.storage.content import Content, Entries
from m4.data.storage.places import Place, is_litter
from m4.processing.video import VIDEO_SUFFIXES

Member = Path | Callable[[], bytes]
_M4_MEMBER = re.compile(r"(?P<key>.+)\.(?P<position>\d+)\.(image\.\w+|text\.txt)$")


def is_image(name: str) -> bool:
    """Or a video."""
    return name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)


def _is_still(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def group_files(names: Iterable[str]) -> list[list[str]]:
    """WebDataset's key ends at a name's first dot. Where that would join images, it ends at the last."""
    by_first_dot = defaultdict(list)
    for name in names:
        folder, _, base = name.rpartition("/")
        m4_style = _M4_MEMBER.match(name)
        by_first_dot[m4_style["key"] if m4_style else f"{folder}/{base.partition('.')[0]}"].append(name)
    groups = []
    for group in by_first_dot.values():
        texts = sum(name.lower().endswith(".txt") for name in group)
        if any(map(_M4_MEMBER.match, group)) or (sum(map(_is_still, group)) <= 1 and texts <= 1):
            groups.append(group)
            continue
        by_last_dot = defaultdict(list)
        for name in group:
            by_last_dot[name.rpartition(".")[0]].append(name)
        groups += by_last_dot.values()
    return groups


class BundleTable(Table):
    options: Options

    @abstractmethod
    def members(self, index: int) -> dict[str, Member]:
        """A record's files, by their names."""

    def record(self, index: int) -> Record:
        names = self.members(index)
        if members := [match for match in map(_M4_MEMBER.match, names) if match]:
            ordered = [match.string for match in sorted(members, key=lambda match: int(match["position"]))]
            return {
                "images": [names[name] if ".image." in name else None for name in ordered],
                "texts": [None if ".image." in name else self._text(names[name]) for name in ordered],
            }
        record: Record = {}
        for name in names:
            if name.lower().endswith(".json"):
                record |= parse_object(self._text(names[name]))
        for role, found in (
            ("image", filter(_is_still, names)),
            ("video", (n for n in names if n.lower().endswith(VIDEO_SUFFIXES))),
            ("text", (n for n in names if n.lower().endswith(".txt"))),
        ):
            first, *others = list(found) or [""]
            if others:
                raise BadRecord(f"Both {first} and {others[0]} could be its {role}.")
            if first:
                record = {key: value for key, value in record.items() if field_name(key) != role}
                record[role] = self._text(names[first]) if role == "text" else names[first]
        return record

    def _text(self, member: Member) -> str:
        if isinstance(member, Path):
            self.options.check_size(member.stat().st_size)
        data = member.read_bytes() if isinstance(member, Path) else member()
        return decode(data, encoding_of(data, self.options)).replace("\r\n", "\n")


class FolderTable(BundleTable):
    def __init__(self, folder: Place, names: list[str], options: Options) -> None:
        self.folder, self.place, self.options = folder, folder / "files", options
        is_media = is_image if options.rules.reads_videos else _is_still
        self.groups = [
            group for group in group_files(names) if any(is_media(name) or _is_caption(name) for name in group)
        ]

    def origin(self, index: int) -> str:
        return str(self.folder / self.groups[index][0])

    def __len__(self) -> int:
        return len(self.groups)

    def members(self, index: int) -> dict[str, Member]:
        places = {name: self.folder / name for name in self.groups[index]}
        return {name: named(name, at.read) if at.is_remote else Path(at.url) for name, at in places.items()}


def _is_caption(name: str) -> bool:
    path = PurePosixPath(name.lower())
    return path.suffix == ".txt" and path.stem not in ("readme", "license", "licence", "copying")


class TarTable(BundleTable):
    """Members are read where they lie in the archive. Nothing is unpacked."""

    content: Content

    def __init__(self, place: Place, options: Options) -> None:
        self.place, self.options, self.content = place, options, unpacked(place, options)
        # For each record, its members' places. A damaged archive ends with a text that says what is wrong.
        self._index = Entries(self.content, "members", lambda: (json.dumps(each).encode() for each in self._scanned()))

    def __len__(self) -> int:
        return len(self._index)

    def origin(self, index: int) -> str:
        spans = json.loads(self._index[index])
        return f"{self.place}: {'the end' if isinstance(spans, str) else next(iter(spans))}"

    def members(self, index: int) -> dict[str, Member]:
        if isinstance(spans := json.loads(self._index[index]), str):
            raise BadRecord(f"The archive is damaged ({spans}); any records after this point are lost.")
        return {name: named(name, partial(self._read, *span)) for name, span in spans.items()}

    def _read(self, start: int, size: int) -> bytes:
        self.options.check_size(size)
        return self.content.read(start, start + size)

    def _scanned(self) -> Iterator[dict[str, tuple[int, int]] | str]:
        spans: dict[str, tuple[int, int]] = {}
        damage, size = "", self.content.size
        try:
            with self.content.open() as file, tarfile.open(fileobj=file, mode="r:") as tar:
                while member := tar.next():
                    if member.isfile() and not is_litter(member.name) and member.offset_data + member.size <= size:
                        # Tars that were joined may use a name twice.
                        name = member.name
                        while name in spans:
                            name = f"again/{name}"
                        spans[name] = member.offset_data, member.size
                if self.content.read(tar.offset, tar.offset + 512) != bytes(512):
                    damage = "its end is missing or garbled"
        except tarfile.TarError as error:
            if not spans:
                raise UnreadableFile(f"{self.place} is not a tar archive: {error}.") from error
            damage = str(error)
        yield from ({name: spans[name] for name in group} for group in group_files(spans))
        yield from filter(None, [damage])
