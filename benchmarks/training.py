"""Cross-attention pretraining on the manual, and fine-tuning SmolVLM on the stamps."""

import shutil

import transformers as hf

from benchmarks.shared import Setting, picture_mask, train_ours, train_peer
from m4.training.config.settings import RunSettings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STAMPS, EPOCHS = 8, 3


def _pretraining(setting: Setting) -> RunSettings:
    data = {"train": [str(setting.data / "manual/docs.jsonl")], "seq_len": 1024}
    return setting.run(
        "pretraining", {"pretrained": str(setting.scratch / "idefics-32")}, data, steps=4, global_batch_size=2
    )


def pretraining_ours(setting: Setting) -> dict:
    return train_ours(_pretraining(setting))


def pretraining_peer(setting: Setting, batch_size: int = 1) -> dict:
    model = hf.IdeficsForVisionText2Text.from_pretrained(setting.scratch / "idefics-32", dtype=setting.dtype)
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part in name for part in ("gated_cross_attn", "perceiver", "additional")))

    # They train in fp32, and this class cannot mix them with bf16 rows by itself.
    model.model.embed_tokens.additional_embedding.register_forward_hook(lambda _, __, rows: rows.to(setting.dtype))

    def image_inputs(ids, pixels):
        return {"pixel_values": pixels, "image_attention_mask": picture_mask(ids, 49153, pixels.shape[1])}

    return train_peer(setting, _pretraining(setting), model, batch_size, image_inputs)


def pretraining_padded(setting: Setting) -> dict:
    return pretraining_peer(setting, batch_size=4)


def _finetuning(setting: Setting) -> RunSettings:
    subset = setting.scratch / "stamps"
    subset.mkdir(exist_ok=True)
    for path in sorted((setting.data / "stamps/files").iterdir())[: 2 * STAMPS]:
        shutil.copy(path, subset)
    model = {"pretrained": SMOLVLM, "max_tiles_per_side": 1, "freeze_text_layers": False, "freeze_lm_head": False}
    batches = {"steps": EPOCHS * STAMPS // 4, "global_batch_size": 4, "micro_batch_size": 4, "lr": 1e-5}
    cache = str(setting.scratch / "runs/features")
    return setting.run("finetuning", model, {"train": [str(subset)], "packing": False}, feature_cache=cache, **batches)


def finetuning_ours(setting: Setting) -> dict:
    return train_ours(_finetuning(setting))


def finetuning_peer(setting: Setting) -> dict:
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=setting.dtype)
    model.model.vision_model.requires_grad_(False)
    return train_peer(setting, _finetuning(setting), model, 4, lambda _, pixels: {"pixel_values": pixels})
