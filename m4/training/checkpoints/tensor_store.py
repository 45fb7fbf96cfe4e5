"""A folder of safetensors files that all ranks write together, published whole and checked by hash."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from m4 import files
from m4.distributed import ranks
from m4.errors import UsageError, first_line
from m4.models.loading.weights import WeightFiles

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
FILE_BYTES = 2 * 2**30


class Damaged(UsageError):
    """Files are missing, or not as they were written."""


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.hashes: dict[str, str] = {}
        self._failure: Exception | None = None

    def add_tensors(self, kind: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.add_mixed((kind, name, tensor) for name, tensor in tensors)

    def add_mixed(self, tensors: Iterable[tuple[str, str, Tensor]]) -> None:
        """Every rank passes the same kinds, names and whole tensors, one at a time, and keeps those dealt to it."""
        loads, size = [0] * ranks.world_size(), 0
        held: dict[str, dict[str, Tensor]] = {}
        for kind, name, tensor in tensors:
            owner = loads.index(min(loads))
            loads[owner] += tensor.nbytes
            if owner == ranks.rank():
                held.setdefault(kind, {})[name] = tensor.detach().cpu().contiguous()
                size += tensor.nbytes
            while held and size >= FILE_BYTES:
                size -= self._flush(*held.popitem())
        for kind in held:
            self._flush(kind, held[kind])

    def add_files(self, write: Callable[[Path], object]) -> None:
        """Small files, which the first rank writes."""
        ranks.on_main(lambda: write(self.folder) and None)

    def finish(self) -> dict[str, str]:
        if self._failure:
            raise OSError(first_line(self._failure))
        return self.hashes

    def _flush(self, kind: str, held: dict[str, Tensor]) -> int:
        path = self.folder / f"{kind}-{ranks.rank():05}-{len(self.hashes):03}.safetensors"
        try:
            if not self._failure:
                save_file(held, path, {"format": "pt"})
                files.flush(path)
                self.hashes[path.name] = files.sha256(path)
        except (OSError, SafetensorError) as error:
            # Kept for later: the other ranks need this one for the remaining gathers.
            self._failure = error
        return sum(tensor.nbytes for tensor in held.values())


@contextmanager
def writing(path: Path) -> Iterator[StoreWriter]:
    """Every rank enters. `path` appears only once all have written everything."""

    def publish(hashes: dict[str, str]) -> None:
        small = {file.name: files.sha256(file) for file in writer.folder.iterdir() if file.name not in hashes}
        manifest = {"format_version": FORMAT_VERSION, "sha256": dict(sorted((hashes | small).items()))}
        (writer.folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
        files.publish_folder(path)

    try:
        writer = StoreWriter(ranks.on_main(lambda: files.begin_folder(path)))
        yield writer
        written = ranks.on_each(writer.finish)
        ranks.on_main(lambda: publish({name: value for hashes in written for name, value in hashes.items()}))
    except OSError as error:
        shutil.rmtree(files.partial_path(path), ignore_errors=True)
        raise UsageError(f"Cannot write {path}: {first_line(error)}. What was saved before is intact.") from error


@dataclass(frozen=True)
class Store:
    folder: Path
    hashes: dict[str, str]

    @classmethod
    def open(cls, folder: Path) -> "Store":
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version, hashes = int(manifest["format_version"]), dict(manifest["sha256"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{folder / MANIFEST} is missing or unreadable.") from error
        if version > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {version}; this m4 reads up to {FORMAT_VERSION}. Upgrade m4.")
        if any(Path(name).name != name for name in hashes):
            raise Damaged(f"{folder / MANIFEST} names files outside its folder.")
        return cls(folder, hashes)

    @property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps(self.hashes, sort_keys=True).encode()).hexdigest()

    def verify(self) -> None:
        """Every rank calls this, and hashes a share of the files."""

        def check() -> None:
            for name in sorted(self.hashes)[ranks.rank() :: ranks.world_size()]:
                if not (self.folder / name).is_file() or files.sha256(self.folder / name) != self.hashes[name]:
                    raise Damaged(f"{self.folder / name} is missing or damaged.")

        ranks.on_each(check)

    def tensors(self, kind: str) -> WeightFiles:
        return WeightFiles.of(str(self.folder), [self.folder / n for n in self.hashes if n.startswith(f"{kind}-")])
