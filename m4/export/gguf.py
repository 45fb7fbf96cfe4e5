"""GGUF files for llama.cpp, written by its own converter, in the shape of LFM2-VL."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from m4.errors import UsageError
from m4.export import lfm2_vl, llama_server
from m4.export.check import QUESTION, chat_inputs, trial_image
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor

logger = logging.getLogger(__name__)

CONVERTER = "convert_hf_to_gguf.py"
# llama.cpp has approximate activations, and keeps some values in half precision.
TOLERANCE = 0.05


def write_gguf(model: VLOOMForCausalLM, processor: VLOOMProcessor, folder: Path, llama_cpp: Path | None) -> None:
    if llama_cpp is None or not (llama_cpp / CONVERTER).is_file():
        raise UsageError(f"The gguf format needs --llama-cpp, the folder of llama.cpp's source that has {CONVERTER}.")
    stock, stock_processor = lfm2_vl.FORMAT.model(model), lfm2_vl.FORMAT.processor(model, processor)
    with TemporaryDirectory(dir=folder) as scratch:
        text, vision = Path(scratch, "text"), Path(scratch, "vision")
        weights = {name: value.contiguous() for name, value in stock.state_dict().items()}
        stock.config.text_config.save_pretrained(text)
        stock_processor.tokenizer.chat_template = processor.chat_template
        stock_processor.tokenizer.save_pretrained(text)
        is_tied = stock.config.tie_word_embeddings
        own = _inside(weights, "model.language_model.", "model.") | (
            {} if is_tied else _inside(weights, "lm_head.", "lm_head.")
        )
        save_file(own, text / "model.safetensors")
        stock.config.architectures = [type(stock).__name__]
        stock.config.save_pretrained(vision)
        (vision / "preprocessor_config.json").write_text(json.dumps(stock_processor.image_processor.to_dict()))
        tower = _inside(weights, "model.vision_tower.", "vision_tower.vision_model.")
        save_file(
            tower | _inside(weights, "model.multi_modal_projector.", "multi_modal_projector."),
            vision / "model.safetensors",
        )
        _convert(llama_cpp, text, folder / llama_server.MODEL)
        _convert(llama_cpp, vision, folder / llama_server.PROJECTOR, "--mmproj")
    if shutil.which("llama-server"):
        logger.info(
            "llama-server gives as many tokens, and log-probabilities within %.1g.", _check(model, processor, folder)
        )
    else:
        logger.warning("llama-server is not on the PATH, so the files were not checked.")
    logger.info("In that folder, serve it with: %s", " ".join(llama_server.command(Path(), processor)))


def _inside(weights: dict[str, torch.Tensor], prefix: str, new: str) -> dict[str, torch.Tensor]:
    return {new + name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def _convert(llama_cpp: Path, source: Path, out: Path, *options: str) -> None:
    command = [sys.executable, llama_cpp / CONVERTER, source, "--outfile", out, "--outtype", "f32", *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise UsageError(f"llama.cpp's converter failed: {done.stderr.strip().rpartition(chr(10))[2]}")


@torch.no_grad()
def _check(model: VLOOMForCausalLM, processor: VLOOMProcessor, folder: Path) -> float:
    """On an image that needs no resizing, since llama.cpp does that in another way."""
    settings = processor.image_processor.settings
    rows, columns = processor.image_processor.grid((333, 201))
    image = trial_image((columns * settings.patch * settings.merge, rows * settings.patch * settings.merge))
    inputs = chat_inputs(processor, image)
    expected = model(**inputs).logits[0, -1].log_softmax(-1)
    with llama_server.running(folder, processor) as address:
        answer = llama_server.ask(address, image, QUESTION, max_tokens=1, logprobs=True, top_logprobs=5)
    if (count := answer["usage"]["prompt_tokens"]) != inputs["input_ids"].shape[1]:
        raise UsageError(
            f"llama-server makes {count} tokens of a prompt of {inputs['input_ids'].shape[1]}, so nothing was exported."
        )
    likeliest = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    difference = max(abs(each["logprob"] - float(expected[each["id"]])) for each in likeliest)
    if not difference <= TOLERANCE:
        raise UsageError(f"In llama-server, log-probabilities change by {difference:.2g}, so nothing was exported.")
    return difference
