"""Data sets at their real size: how even an epoch is, how well mixed, and what reading costs."""

import io
import json
import shutil
import tarfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import transformers as hf
from PIL import Image

import m4
from benchmarks.shared import Setting
from m4.data.batching.collate import Collator
from m4.data.batching.encoding import DocumentEncoder
from m4.data.batching.loader import BatchSlots, Loader
from m4.data.batching.packing import Segment
from m4.data.batching.slot import BatchSlot, Feed
from m4.data.readers import open_sources
from m4.data.settings import DataSettings
from tests.data.server import served
from tests.tiny import CONNECTOR, Backbones

CLASSES = 10


def _folder(setting: Setting, name: str) -> Path:
    (folder := setting.scratch / "large" / name).mkdir(parents=True, exist_ok=True)
    return folder


def _image(side: int, seed: int = 0) -> bytes:
    """Noise, which PNG cannot make smaller."""
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _write_tar(path: Path, texts: list[str], image: bytes) -> None:
    with tarfile.open(path, "w") as tar:
        for index, text in enumerate(texts):
            for suffix, content in (("png", image), ("txt", text.encode())):
                entry = tarfile.TarInfo(f"{index}.{suffix}")
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))


def _encoder(setting: Setting, source: Path, **settings: object) -> DocumentEncoder:
    processor = m4.VLOOMProcessor(hf.AutoTokenizer.from_pretrained(setting.scratch / "idefics-32"), {"size": 224})
    processor.chat_template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endfor %}"
    )
    common = {"train": [str(source)], "cache_dir": str(setting.scratch / "large/cache"), "packing": False}
    return DocumentEncoder(processor, DataSettings.parse(common | settings))


def _trained_on(encoder: DocumentEncoder, batch: int, count: int) -> list[Segment]:
    feed = Feed(open_sources(encoder.settings)[0], 0, batch)
    slots = [BatchSlot(feed, encoder, index, None) for index in range(batch)]
    return [slots[number % batch].next_row().segments[0] for number in range(count)]


def evenness(setting: Setting, tenths: int, batch: int) -> dict:
    folder, sizes = _folder(setting, f"uneven-{tenths}"), [4000 * tenths] + [25 * tenths] * 39
    for number, size in enumerate(sizes):
        (folder / f"{number}.jsonl").write_text('{"text": "A"}\n' * size)
    seen = Counter(segment.origin for segment in _trained_on(_encoder(setting, folder), batch, sum(sizes)))
    return {"seen": len(seen) / sum(sizes), "most": max(seen.values())}


def mixing(setting: Setting, tenths: int, as_tars: int) -> dict:
    """The fewest classes in any 800 consecutive rows of the first 2,400."""
    folder, size = _folder(setting, f"sorted-{tenths}-{as_tars}"), 1000 * tenths
    for label in range(CLASSES if as_tars else 0):
        _write_tar(folder / f"{label}.tar", [str(label)] * size, _image(8))
    if not as_tars:
        rows = [{"image": _image(8), "text": str(label)} for label in range(CLASSES)]
        table = pyarrow.Table.from_pylist([row for row in rows for _ in range(size)])
        pyarrow.parquet.write_table(table, folder / "all.parquet", row_group_size=size)
    labels = [segment.ids[-2] for segment in _trained_on(_encoder(setting, folder), 8, 2400)]
    return {"classes": min(len(set(labels[start : start + 800])) for start in range(1600))}


def write_llava(setting: Setting, tenths: int) -> dict:
    folder = _folder(setting, f"llava-{tenths}")
    (folder / "0.png").write_bytes(_image(8))
    with (folder / "rows.json").open("w") as file:
        for index in range(66_500 * tenths):
            said = [("human", f"What is in image {index}?"), ("gpt", "A red bus stands by a wall. " * 5)] * 4
            turns = [{"from": role, "value": text} for role, text in said]
            turns[0]["value"] = "<image>\n" + turns[0]["value"]
            file.write(
                ",["[not index] + json.dumps({"id": str(index), "image": "0.png", "conversations": turns}, indent=2)
            )
        file.write("]")
    return {"bytes": (folder / "rows.json").stat().st_size}


def write_parquet(setting: Setting, tenths: int) -> dict:
    """Three row groups for each tenth, of 1,000 images of 150 kB."""
    path, image = _folder(setting, f"parquet-{tenths}") / "all.parquet", _image(223)
    schema = pyarrow.schema({"image": pyarrow.binary(), "text": pyarrow.string()})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in range(3 * tenths):
            # What follows a PNG's end is not read, and keeps the images from being stored once.
            images = [image + f"{group} {row}".encode() for row in range(1000)]
            writer.write_table(pyarrow.table({"image": images, "text": ["An image"] * 1000}, schema))
    return {"bytes": path.stat().st_size}


def _loaded(setting: Setting, encoder: DocumentEncoder, batch: int, workers: int, rows: int) -> dict:
    """Memory is the most that this process and its workers held together, shared pages counted once."""
    me, is_done, held = psutil.Process(), threading.Event(), [0]

    def now() -> int:
        return sum(process.memory_full_info().pss for process in (me, *me.children()))

    def watch() -> None:
        while not is_done.wait(0.1):
            held.append(now())

    before, peak_before, started = now(), setting.peak_gib(), time.perf_counter()
    (watcher := threading.Thread(target=watch)).start()
    (dataset,) = open_sources(encoder.settings)[0]
    dataset.fingerprint()
    groups = [list(range(start, start + 8)) for start in range(0, batch, 8)]
    collate = Collator(encoder, encoder.settings, encoder.settings.train)
    loader = Loader(BatchSlots(Feed([dataset], 0, batch), collate, dict.fromkeys(range(batch)), groups), workers)
    next(loader)
    seconds = time.perf_counter() - started
    for _ in range(rows // batch):
        next(loader)
    is_done.set()
    watcher.join()
    loader.close()
    own = (setting.peak_gib() - peak_before) * 2**30
    return {"gb": max(max(held) - before, own) / 1e9, "start": seconds}


def llava(setting: Setting, tenths: int) -> dict:
    return _loaded(
        setting, _encoder(setting, _folder(setting, f"llava-{tenths}") / "rows.json", packing=True), 8, 0, 400
    )


def parquet(setting: Setting, tenths: int, batch: int, workers: int) -> dict:
    encoder = _encoder(setting, _folder(setting, f"parquet-{tenths}"), packing=True, seq_len=16)
    # Each of them lays the row groups out anew.
    shutil.rmtree(str(encoder.settings.cache_dir), ignore_errors=True)
    return _loaded(setting, encoder, batch, workers, 1024)


def over_http(setting: Setting, tenths: int) -> dict:
    folder = _folder(setting, f"served-{tenths}")
    for number in range(16):
        _write_tar(folder / f"{number:02}.tar", [f"{number} {row}" for row in range(10 * tenths)], _image(128, number))

    def losses(name: str, root: object) -> list[float]:
        config = {
            "model": {"language_model_name": tiny.language(), "vision_model_name": tiny.vision(), **CONNECTOR},
            "data": {
                "train": f"{root}/{{00..15}}.tar",
                "seq_len": 64,
                "workers": 2,
                "cache_dir": folder.parent / "cache",
            },
            "train": {"output_dir": setting.scratch / "runs" / name, "epochs": 1, "global_batch_size": 8},
        }
        return [line["loss"] for line in m4.train(config).metrics]

    tiny = Backbones(_folder(setting, "tiny"))
    with served(folder) as server:
        server.faults |= {"03.tar": ["drop"], "09.tar": [503]}
        remote = losses("remote", server.url)
        sent = sum(size for _, size in server.sent) / sum(path.stat().st_size for path in folder.iterdir())
    return {"sent": sent, "remote": remote, "local": losses("local", folder)}
