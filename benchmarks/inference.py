"""Decoding after images, ranking answers, and how a training row's cost grows."""

import statistics
from itertools import pairwise

import torch
import transformers as hf

from benchmarks.shared import BOUNDARY, IMAGE, Setting, image_mask
from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.data.batching.encoding import DocumentEncoder
from m4.data.readers.shapes import COLOURS, SHAPES, Shapes
from m4.data.settings import EncodingSettings
from m4.evaluation.samples import Sample, with_examples
from m4.inference.predictor import Predictor
from m4.training.memory import freed_tensors_given_back

NEW_TOKENS = 16


def _ours(setting: Setting, latents: int) -> VLOOMForCausalLM:
    return VLOOMForCausalLM.from_pretrained(setting.idefics(latents), dtype=setting.dtype).to(setting.device)


def _document(images: int, length: int) -> torch.Tensor:
    ids = torch.randint(10, 40000, (length,), generator=torch.Generator().manual_seed(0))
    for start in range(0, length // images * images, length // images):
        ids[start : start + 3] = torch.tensor([BOUNDARY, IMAGE, BOUNDARY])
    return ids


def _pixels(setting: Setting, count: int) -> torch.Tensor:
    return torch.randn(count, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(setting.device, setting.dtype)


def _decoding(setting: Setting, model, image_inputs) -> dict:
    result = {}
    for images in (1, 8):
        ids, times = _document(images, 64)[None].to(setting.device), []

        def note_time(generated, *_, times=times, **__):
            times.append(setting.now())
            return torch.zeros(1, dtype=torch.bool, device=generated.device)

        options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "stopping_criteria": [note_time]}
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), **image_inputs(ids, _pixels(setting, images)), **options
        )
        result[f"speed_{images}"] = 1 / statistics.median(later - earlier for earlier, later in pairwise(times))
        result[f"tokens_{images}"] = output[0].tolist()
    return result


def decoding_ours(setting: Setting) -> None:
    model = _ours(setting, 64)
    while True:
        setting.report(_decoding(setting, model, lambda _, pixels: {"pixel_values": pixels}))


def decoding_peer(setting: Setting) -> None:
    model = hf.IdeficsForVisionText2Text.from_pretrained(setting.idefics(64), dtype=setting.dtype)

    def image_inputs(ids, pixels):
        return {"pixel_values": pixels[None], "image_attention_mask": image_mask(ids, IMAGE, len(pixels))}

    while True:
        setting.report(_decoding(setting, model.to(setting.device), image_inputs))


def ranking(setting: Setting) -> dict:
    """Ten answers after a 4-shot prompt: from one cached prompt, and each by itself."""
    model = _ours(setting, 32)
    predictor = Predictor(model, DocumentEncoder(VLOOMProcessor.for_model(model), EncodingSettings()))
    *shots, query = (Sample("", Shapes("builtin:shapes").read(index)) for index in range(5))
    group = [with_examples(shots, query, f"A {colour} {shape}.") for colour in COLOURS for shape in SHAPES][:10]
    ways = {
        "shared": lambda: predictor.rank([group])[0],
        "separate": lambda: [-predictor.losses([predictor.encoder.whole(document)])[0] for document in group],
    }
    result: dict = {name: [] for name in ways}
    for name, way in [*ways.items()] * 3:
        started = setting.now()
        result[f"{name}_scores"] = way()
        result[name].append(setting.now() - started)
    return result


def row(setting: Setting, length: int, images: int) -> dict:
    """Forward and backward, with activation checkpointing, over a row of 512-token documents."""
    model = _ours(setting, 32).train()
    model.activation_checkpointing_enable()
    documents = length // 512
    ids = _document(images // documents, 512).repeat(documents)[None].to(setting.device)
    positions, pixels = torch.arange(512, device=setting.device).repeat(documents)[None], _pixels(setting, images)
    with freed_tensors_given_back(torch.device(setting.device)):
        model(ids[:, 3:40], labels=ids[:, 3:40]).loss.backward()
        started = setting.now()
        model(ids, position_ids=positions, pixel_values=pixels, labels=ids).loss.backward()
        return {"seconds": setting.now() - started, "peak_gib": setting.peak_gib()}
