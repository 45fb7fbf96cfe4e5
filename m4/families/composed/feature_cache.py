"""A frozen encoder's outputs on disk, so that an image goes through it once, not once an epoch."""

import hashlib
import json
import logging
import os
import re
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from m4.config.settings import RunSettings
from m4.data.batching.images import ImageBytes
from m4.devices import send
from m4.models import vision
from m4.models.image_inputs import by_shape
from m4.models.loading import shards
from m4.models.vloom import VLOOMForCausalLM
from m4.parallel import ranks
from m4.processing.pixels import ImageProcessor

logger = logging.getLogger(__name__)

# Any other file there is the user's.
_ENTRY = re.compile(r"encoder-[0-9a-f]{24}/[0-9a-f]{2}/[0-9a-f]{32,}\.features(\.[0-9a-f]{32})?")


def open_cache(model: VLOOMForCausalLM, image_processor: ImageProcessor, run: RunSettings) -> "FeatureCache | None":
    settings = run.train
    if settings.feature_cache is None:
        return None
    if shards.has_shards(model.vision_model) or any(weight.requires_grad for weight in model.vision_model.parameters()):
        logger.warning("The feature cache is off, because the encoder trains or is sharded.")
        return None
    return FeatureCache(
        model, image_processor, Path(settings.feature_cache), int(settings.feature_cache_gb * 1e9), run.model.quantize
    )


class FeatureCache:
    """An entry's key is a hash of an image's bytes, in a folder named by a hash of the encoder.

    When it is full nothing more is added: as epochs go round, evicting would only lose the entries needed next.
    """

    def __init__(
        self, model: VLOOMForCausalLM, image_processor: ImageProcessor, root: Path, limit: int, quantized: str | None
    ) -> None:
        self.model, self.image_processor, self._hits, self._quantized = model, image_processor, 0, quantized
        self.folder = root / f"encoder-{ranks.on_main(self._encoder_hash)}"
        self.room = ranks.on_main(lambda: self._make_room(root, limit)) // ranks.world_size()
        # This step's new entries. A GPU may not have computed them yet.
        self._unwritten: dict[str, Tensor] = {}

    @torch.no_grad()
    def features(self, images: ImageBytes) -> Tensor | list[Tensor]:
        """On the images' device, in the encoder's dtype. Only what training sees is added and counted."""
        keys, pixels = images.digests, images.each()
        stored = {key: self._unwritten[key] if key in self._unwritten else self._read(key) for key in set(keys)}
        found = send({key: features for key, features in stored.items() if features is not None}, images.values.device)
        missing = {key: pixels[index] for index, key in enumerate(keys) if key not in found}
        self._hits += self.model.training * (len(keys) - len(missing))
        computed = by_shape(self._encoded, list(missing.values()), [each.shape for each in missing.values()])
        found |= zip(missing, computed, strict=True)
        for key in missing:
            if self.model.training and self.room > found[key].nbytes:
                self._unwritten[key] = found[key].contiguous().to("cpu", non_blocking=True)
        features = [found[key] for key in keys]
        return features if self.image_processor.is_native else torch.stack(features)

    def _encoded(self, pixels: Tensor, _: object) -> Tensor:
        return vision.encode(
            self.model.vision_model, self.model.config.vision_config, self.image_processor.normalize(pixels)
        )

    def write_new_entries(self) -> None:
        """Call this once the step has waited for the device, so that all copies to the host have arrived."""
        while self._unwritten:
            self._write(*self._unwritten.popitem())

    def take_hits(self) -> int:
        """How many images were spared the encoder since the last call."""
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
        content, path = save({"features": features.contiguous()}), self._path(key)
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
        digest.update(self.image_processor.settings.model_dump_json(include={"size", "mean", "std"}).encode())
        digest.update((self._quantized or "").encode())
        for name, weight in self.model.vision_model.state_dict().items():
            digest.update(f"{name} {weight.dtype}".encode())
            digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:24]

    def _make_room(self, root: Path, limit: int) -> int:
        """Other encoders' entries give way, oldest first, until they fill half of the limit at most."""
        entries: dict[Path, os.stat_result] = {}
        for path in root.glob("encoder-*/*/*"):
            with suppress(OSError):
                if _ENTRY.fullmatch(path.relative_to(root).as_posix()):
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
