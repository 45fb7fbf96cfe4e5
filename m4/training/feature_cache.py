"""A frozen encoder's outputs on disk, so that a picture goes through it once, not once an epoch."""

import hashlib
import json
import logging
import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from m4.distributed import ranks, zero
from m4.models import vision
from m4.models.vloom import VLOOMForCausalLM
from m4.training.config.settings import TrainSettings

logger = logging.getLogger(__name__)

ENTRIES = "encoder-*/*/*.features*"


def open_cache(model: VLOOMForCausalLM, settings: TrainSettings) -> "FeatureCache | None":
    if settings.feature_cache is None:
        return None
    if zero.has_shards(model.vision_model) or any(weight.requires_grad for weight in model.vision_model.parameters()):
        logger.warning("The feature cache is off, because the encoder trains or is sharded.")
        return None
    return FeatureCache(model, Path(settings.feature_cache), int(settings.feature_cache_gb * 1e9))


class FeatureCache:
    """An entry's key is a hash of the pixels that the encoder would get, in a folder named by the encoder's.

    When it is full nothing more is added: as epochs go round, evicting would only lose the entries needed next.
    """

    def __init__(self, model: VLOOMForCausalLM, root: Path, limit: int) -> None:
        self.model, self._hits = model, 0
        self.folder = root / f"encoder-{ranks.on_main(self._encoder_hash)}"
        self.room = ranks.on_main(lambda: self._make_room(root, limit)) // ranks.world_size()

    @torch.no_grad()
    def features(self, pixels: Tensor, device: torch.device) -> Tensor:
        """`pixels` are on the CPU."""
        keys = [hashlib.sha1(picture.numpy()).hexdigest() for picture in pixels]
        found = {key: self._read(key) for key in keys}
        missing = [key for key, features in found.items() if features is None]
        self._hits += len(keys) - len(missing)
        if missing:
            batch = pixels[[keys.index(key) for key in missing]].to(device)
            computed = vision.encode(self.model.vision_model, self.model.config.vision_config, batch)
            found |= zip(missing, computed, strict=True)
            for key, features in zip(missing, computed, strict=True):
                self._write(key, features)
        return torch.stack([features.to(device) for key in keys if (features := found[key]) is not None])

    def take_hits(self) -> int:
        """How many pictures were spared the encoder since the last call."""
        hits, self._hits = self._hits, 0
        return hits

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.features"

    def _read(self, key: str) -> Tensor | None:
        """An entry is safetensors and a checksum, which finds what a crash left half written."""
        with suppress(OSError, SafetensorError):
            content = self._path(key).read_bytes()
            if len(content) > 4 and zlib.crc32(content[:-4]).to_bytes(4) == content[-4:]:
                return load(content[:-4])["features"]
        return None

    def _write(self, key: str, features: Tensor) -> None:
        if features.nbytes > self.room:
            return
        content, path = save({"features": features.cpu().contiguous()}), self._path(key)
        self.room -= len(content) + 4
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        try:
            if self.room >= 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(content + zlib.crc32(content).to_bytes(4))
                partial.replace(path)
        except OSError as error:
            logger.warning("Nothing more is added to the feature cache: %s", error)
            self.room = 0
            with suppress(OSError):
                partial.unlink()

    def _encoder_hash(self) -> str:
        digest = hashlib.sha256(json.dumps(self.model.config.vision_config.to_diff_dict(), default=str).encode())
        for name, weight in self.model.vision_model.state_dict().items():
            digest.update(f"{name} {weight.dtype}".encode())
            digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:24]

    def _make_room(self, root: Path, limit: int) -> int:
        """Other encoders' entries give way, oldest first, until they fill half of the limit at most."""
        entries: dict[Path, os.stat_result] = {}
        for path in root.glob(ENTRIES):
            with suppress(OSError):
                entries[path] = path.stat()
        others = sorted(
            (path for path in entries if self.folder not in path.parents), key=lambda p: -entries[p].st_mtime
        )
        foreign = sum(entries[path].st_size for path in others)
        while foreign > limit // 2:
            oldest = others.pop()
            foreign -= entries.pop(oldest).st_size
            oldest.unlink(missing_ok=True)
        return limit - sum(entry.st_size for entry in entries.values())
