"""`make test-serving`: a model that is composed and trained here answers through a real llama-server as it does here.

It needs llama-server on the PATH, llama.cpp's source in LLAMA_CPP, and the hub, for a tokenizer that llama.cpp knows.
"""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import m4
from m4.data.readers import open_dataset
from m4.data.source import SourceSettings
from m4.export import llama_server
from tests.runs import vloom

SIZES = [(64, 64), (96, 64), (64, 128), (75, 53), (200, 170)]
QUESTION = "What is it?"
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
MODEL = {
    "language_model_params": SMALL | {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True},
    "tokenizer_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vision_model_params": SMALL
    | {"model_type": "siglip_vision_model", "image_size": 64, "patch_size": 16, "num_hidden_layers": 3},
    "fusion": "inline",
    "image_fit": "native",
    "image_markup": "lfm2",
    "max_image_tokens": 8,
    "pixel_shuffle_factor": 2,
    "freeze_text_layers": False,
    "freeze_vision_layers": False,
}


def shapes(name, count):
    documents = (document for _, document in islice(open_dataset(SourceSettings(path=name)).records(), count))
    return [
        (each.images[0].load().resize(SIZES[number % len(SIZES)]), each.text) for number, each in enumerate(documents)
    ]


def main(folder):
    records = [{"image": image, "question": QUESTION, "answer": text} for image, text in shapes("builtin:shapes", 400)]
    settings = {"output_dir": folder / "run", "steps": 200, "global_batch_size": 2, "micro_batch_size": 2, "lr": 3e-3}
    final = m4.train({"model": MODEL, "data": {"train": records, "seq_len": 256}, "train": settings}).final
    assert vloom("export", final, folder / "gguf", "--format", "gguf", "--llama-cpp", os.environ["LLAMA_CPP"]) == 0
    (folder / "held-out").mkdir()
    pictures = [image for image, _ in shapes("builtin:shapes/test", 10)]
    for number, image in enumerate(pictures):
        image.save(folder / f"held-out/{number}.png")
    asking = "--chat", "--prompt", QUESTION, "--max-new-tokens", 16
    assert vloom("generate", final, "--data", folder / "held-out", "--out", folder / "answers.jsonl", *asking) == 0
    ours = [json.loads(line)["text"] for line in (folder / "answers.jsonl").read_text().splitlines()]
    with llama_server.running(folder / "gguf", m4.load(final)[1]) as address:
        answers = [llama_server.ask(address, image, QUESTION, max_tokens=16) for image in pictures]
    served = [answer["choices"][0]["message"]["content"].strip() for answer in answers]
    print(*zip(ours, served, strict=True), sep="\n")
    assert served == ours, "The server's answers differ."
    assert len(set(ours)) > 2, "The answers do not depend on the images."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
