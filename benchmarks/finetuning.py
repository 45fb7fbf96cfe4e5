"""Fine-tuning with a frozen encoder, by `m4.train` and by TRL's `SFTTrainer`, on the same samples in the same order."""

import json
from pathlib import Path

import torch
import transformers as hf
from PIL import Image

from benchmarks.shared import Setting, train_ours
from benchmarks.speed import SAMPLES_PER_STEP, TURNS
from m4.training.preview import Preview

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ["What is this?", "Describe the image.", "What does it show?", "Name the object."]
QWEN_PIXELS = 448 * 448
LR = 1e-5


def smolvlm(setting: Setting, trl_batch: int = 0) -> None:
    _finetune(setting, {"pretrained": SMOLVLM, "max_tiles_per_side": 1}, 1, trl_batch, do_image_splitting=False)


def sharing(setting: Setting, trl_batch: int = 0) -> None:
    _finetune(setting, {"pretrained": SMOLVLM, "max_tiles_per_side": 1}, 4, trl_batch, do_image_splitting=False)


def qwen(setting: Setting, trl_batch: int = 0) -> None:
    _finetune(setting, {"pretrained": str(setting.scratch / "qwen")}, 1, trl_batch)


def _finetune(setting: Setting, model: dict, questions: int, trl_batch: int, **processing: object) -> None:
    """Ours, unless TRL's batch size is given. No image comes twice, so no cache would help."""
    rows = SAMPLES_PER_STEP // questions
    stamps = sorted((setting.data / "stamps/files").glob("*.png"))
    records = [
        {"images": [_flattened(path, setting.scratch)], "texts": _answered(path)[:questions]}
        for path in stamps[:: len(stamps) // (rows * TURNS)][: rows * TURNS]
    ]
    (source := setting.scratch / "questions.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    run = setting.run(
        "finetuning",
        model | {"freeze_text_layers": False, "freeze_lm_head": False},
        {"train": [{"path": str(source), "share_pictures": questions > 1}], "packing": False, "padding_free": True},
        **{"steps": TURNS, "global_batch_size": rows, "micro_batch_size": rows},
        **{"lr": LR, "schedule": "constant", "warmup_steps": 0},
    )
    if not trl_batch:
        return train_ours(setting, run)
    processor = hf.AutoProcessor.from_pretrained(model["pretrained"], **processing)
    samples = []
    for number, document in enumerate(Preview(run).documents(SAMPLES_PER_STEP * TURNS)):
        record = records[int(document["origin"].rpartition(":")[2]) - 1]
        asked = [{"type": "image"}, {"type": "text", "text": QUESTIONS[number % questions]}]
        prompt = processor.apply_chat_template([{"role": "user", "content": asked}], add_generation_prompt=True)
        samples.append({"image": record["images"][0], "prompt": prompt, "completion": document["learned"][0]})
    # Only here, so that TRL does not count towards our memory.
    from benchmarks.sft import train_trl

    return train_trl(setting, model["pretrained"], processor, samples, trl_batch, LR)


def _answered(stamp: Path) -> list[dict]:
    return [{"user": question, "assistant": stamp.with_suffix(".txt").read_text()} for question in QUESTIONS]


def _flattened(stamp: Path, folder: Path) -> str:
    """On white, since the two sides treat transparency differently."""
    image = Image.open(stamp).convert("RGBA")
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").save(folder / stamp.name)
    return str(folder / stamp.name)


def save_qwen(setting: Setting) -> dict:
    """Random weights: a language model of SmolLM2-135M's shape, with its tokenizer, and an encoder of 67M."""
    tags = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tags |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", extra_special_tokens=tags)
    template = (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
        "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
        "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
    )
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": QWEN_PIXELS})
    processor = hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template)
    text = {"vocab_size": len(tokenizer), "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}}
    vision = {"depth": 12, "hidden_size": 640, "intermediate_size": 1728, "num_heads": 8, "out_hidden_size": 576}
    config = hf.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"fullatt_block_indexes": [5, 11]},
        tie_word_embeddings=True,
        **{f"{key}_id": tokenizer.convert_tokens_to_ids(tag) for key, tag in tags.items()},
    )
    torch.manual_seed(0)
    model = hf.Qwen2_5_VLForConditionalGeneration(config)
    for part in (model, processor):
        part.save_pretrained(setting.scratch / "qwen")
    return {"parameters": model.num_parameters()}
