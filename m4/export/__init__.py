"""Writing a model or a checkpoint as a folder, in our format or in one that stock transformers loads."""

import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from m4 import files, ownership
from m4.errors import UsageError
from m4.export import idefics, idefics3
from m4.export.check import StockFormat, check_same_answers
from m4.hub.models import TRAINING_FILE
from m4.models.config import VLOOMConfig
from m4.models.idefics.writing import as_stock_model
from m4.models.loading.own_code import trust_code
from m4.models.loading.sources import Source
from m4.models.vloom import VLOOMForCausalLM
from m4.processing.processor import VLOOMProcessor
from m4.training.checkpoints.as_model import find_checkpoint, load_model, model_from_checkpoint
from m4.training.checkpoints.exporting import export_checkpoint, write_summary

logger = logging.getLogger(__name__)

STOCK_FORMATS: dict[str, StockFormat] = {"idefics": idefics, "idefics3": idefics3}


def export(source: str | Path, out: Path, format: str = "vloom", trust_remote_code: bool = False) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not empty. Choose another folder, or remove it.")
    checkpoint, out = find_checkpoint(source), out.resolve()
    if checkpoint and format == "vloom":
        # No code would run here, but the export would pass it on.
        trust_code(
            VLOOMConfig.from_pretrained(checkpoint.frozen.folder),
            Source(str(checkpoint.frozen.folder)),
            trust_remote_code,
        )
        export_checkpoint(checkpoint, out)
        return
    options: dict[str, Any] = {
        "dtype": None if format == "vloom" else torch.float32,
        "trust_remote_code": trust_remote_code,
    }
    model = model_from_checkpoint(checkpoint, **options) if checkpoint else load_model(source, **options)
    processor = VLOOMProcessor.for_model(model)
    with files.writing_to(out), ExitStack() as stack:
        partial = files.begin_folder(out)
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        if format == "vloom":
            model.save_pretrained(partial)
            processor.save_pretrained(partial)
        else:
            difference = _write_stock_folder(model, processor, format, partial)
            logger.info("Stock transformers gives the same ids, and logits within %.1g.", difference)
        if checkpoint:
            write_summary(checkpoint, partial)
        elif Path(source, TRAINING_FILE).is_file():
            shutil.copy(Path(source, TRAINING_FILE), partial)
        ownership.publish(out)


def _write_stock_folder(model: VLOOMForCausalLM, processor: VLOOMProcessor, format: str, folder: Path) -> float:
    """`model` is in fp32. Returns the largest difference between its logits and those of what was written."""
    as_stock_model(model, format).save_pretrained(folder)
    STOCK_FORMATS[format].stock_processor(model, processor).save_pretrained(folder)
    return check_same_answers(model, processor, STOCK_FORMATS[format], folder)
