"""The loader alone, on one core: tars of JPEGs to normalised pixels and token ids."""

import io
import json
import shutil
import tarfile
import time
import tracemalloc
from itertools import islice

import torch
import transformers as hf
import webdataset
from PIL import Image

from benchmarks.shared import Setting
from m4 import VLOOMProcessor
from m4.data.batching.collate import Collator
from m4.data.batching.encoding import DocumentEncoder
from m4.data.batching.slot import BatchSlot, Feed
from m4.data.readers import open_sources
from m4.data.settings import DataSettings
from m4.processing.images import load_image

IMAGES, BATCH, SHARDS = 800, 16, 8


def save_jpegs(setting: Setting) -> dict:
    """The stamps at the size of web photos, 640 by 480."""
    (setting.scratch / "jpegs").mkdir()
    stamps = sorted((setting.data / "stamps/files").glob("*.png"))
    for shard in range(SHARDS):
        with tarfile.open(setting.scratch / f"jpegs/{shard}.tar", "w") as tar:
            for index in range(shard, IMAGES, SHARDS):
                path, jpeg = stamps[index % len(stamps)], io.BytesIO()
                load_image(path).resize((640, 480), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=90)
                for suffix, content in (("jpg", jpeg.getvalue()), ("txt", path.with_suffix(".txt").read_bytes())):
                    entry = tarfile.TarInfo(f"{index}.{suffix}")
                    entry.size = len(content)
                    tar.addfile(entry, io.BytesIO(content))
    return {}


def _encoder(setting: Setting, folder: str, **settings: object) -> DocumentEncoder:
    processor = VLOOMProcessor(hf.AutoTokenizer.from_pretrained(setting.scratch / "idefics-32"), {"size": 224})
    return DocumentEncoder(processor, DataSettings.parse({"train": [str(setting.scratch / folder)], **settings}))


def _timed(batches) -> dict:
    torch.set_num_threads(1)
    total, seconds, started = torch.zeros(()), [], time.perf_counter()
    for pixels in islice(batches, IMAGES // BATCH):
        seconds.append(time.perf_counter() - started)
        total += pixels.mean()
        started = time.perf_counter()
    return {"speed": IMAGES / sum(seconds), "mean_pixel": float(total / len(seconds))}


def loading_ours(setting: Setting) -> dict:
    encoder = _encoder(setting, "jpegs", packing=False)

    def batches():
        slot = BatchSlot(Feed(open_sources(encoder.settings)[0], 0, 1), encoder, 0, None)
        collate = Collator(encoder, encoder.settings, encoder.settings.train)
        while True:
            batch = collate([slot.packer.next_row() for _ in range(BATCH)])
            yield encoder.image_processor.normalize(batch.images.stacked())

    return _timed(batches())


def loading_peer(setting: Setting) -> dict:
    tokenizer, fit = hf.AutoTokenizer.from_pretrained(setting.scratch / "idefics-32"), hf.SiglipImageProcessor()

    def batches():
        shards = sorted(map(str, (setting.scratch / "jpegs").iterdir()))
        samples = webdataset.WebDataset(shards, shardshuffle=SHARDS).decode("pil").to_tuple("jpg", "txt")
        for images, texts in samples.batched(BATCH):
            tokenizer(list(texts), padding=True, return_tensors="pt")
            yield fit(images, return_tensors="pt").pixel_values

    return _timed(batches())


def resuming(setting: Setting, copies: int) -> dict:
    """From opening the source to the first step's rows, at five points of a run with four slots."""
    folder = setting.scratch / f"runs/shards-{copies}"
    folder.mkdir(parents=True)
    for index in range(SHARDS * copies):
        shutil.copy(setting.scratch / f"jpegs/{index % SHARDS}.tar", folder / f"{index}.tar")
    encoder = _encoder(setting, str(folder), seq_len=256)

    def slots(cursors):
        sources = open_sources(encoder.settings)[0]
        sources[0].fingerprint()
        return [BatchSlot(Feed(sources, 0, 4), encoder, index, cursor) for index, cursor in enumerate(cursors)]

    running, seconds = slots([None] * 4), []
    for _ in range(5):
        for slot in running * 2:
            slot.packer.next_row()
        cursors, started = json.loads(json.dumps([slot.cursor for slot in running])), time.perf_counter()
        rows = [slot.packer.next_row() for slot in slots(cursors)]
        seconds.append(time.perf_counter() - started)
    tracemalloc.start()
    rows = [slot.packer.next_row() for slot in slots(cursors)]
    return {"seconds": seconds, "peak_mib": tracemalloc.get_traced_memory()[1] / 2**20, "rows": len(rows)}
