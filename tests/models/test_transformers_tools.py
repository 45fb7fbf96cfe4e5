"""Our folders under transformers' Auto classes, pipeline and Trainer."""

import pytest
import torch
import transformers as hf

from m4 import VLOOMConfig, VLOOMForCausalLM, VLOOMProcessor
from m4.data.batching.encoding import DocumentEncoder
from m4.data.document import Document, Picture, Text, Turn
from m4.data.settings import EncodingSettings
from tests.tiny import FUSIONS, make_image, prompt


@pytest.mark.parametrize("fusion", FUSIONS)
def test_auto_classes_and_the_pipeline(backbones, tmp_path, fusion):
    model, processor = backbones.compose(fusion=fusion)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    assert isinstance(hf.AutoConfig.from_pretrained(tmp_path), VLOOMConfig)
    assert isinstance(hf.AutoProcessor.from_pretrained(tmp_path), VLOOMProcessor)
    assert isinstance(hf.AutoModelForImageTextToText.from_pretrained(tmp_path), VLOOMForCausalLM)

    def continuation(batch):
        output = model.generate(**batch, max_new_tokens=4)
        return processor.decode(output[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    pipeline = hf.pipeline("image-text-to-text", model=str(tmp_path))
    options = {"max_new_tokens": 4, "return_full_text": False}
    (answer,) = pipeline(make_image(0), text="<image>A photo", **options)
    assert answer["generated_text"] == continuation(prompt(processor, "<image>A photo"))
    messages = [
        {"role": "user", "content": [{"type": "image", "image": make_image(0)}, {"type": "text", "text": "What?"}]}
    ]
    assert processor.apply_chat_template(messages, add_generation_prompt=True) == "<s>User: <image>What?\nAssistant:"
    (answer,) = pipeline(text=messages, **options)
    assert answer["generated_text"] == continuation(prompt(processor, "User: <image>What?\nAssistant:"))


def test_under_trainer_accumulation_equals_one_large_batch(backbones, tmp_path):
    texts = ["<image>A photo of a red circle and the cross", "A", "<image>the", "a large blue triangle"]

    def losses(batch_size, accumulation):
        model, processor = backbones.compose()

        def collate(rows):
            batch = dict(
                processor(
                    text=[row["text"] for row in rows],
                    images=[[make_image(0)] * row["text"].count("<image>") for row in rows],
                    padding=True,
                    padding_side="right",
                    return_tensors="pt",
                )
            )
            return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

        arguments = hf.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            max_steps=3,
            learning_rate=1e-3,
            logging_steps=1,
            remove_unused_columns=False,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = hf.Trainer(model, arguments, collate, [{"text": text} for text in texts], processing_class=processor)
        trainer.train()
        saved = VLOOMForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
        assert torch.equal(saved.connector.resampler.latents, model.connector.resampler.latents)
        return [line["loss"] for line in trainer.state.log_history if "loss" in line]

    whole = losses(4, 1)
    assert whole[-1] < whole[0]
    assert losses(1, 4) == pytest.approx(whole, abs=1e-3)


def test_compute_metrics_gets_logits(backbones, tmp_path):
    model, processor = backbones.compose()
    batch, seen = prompt(processor, "<image>A photo"), []
    row = dict(batch) | {"labels": batch["input_ids"]}
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, remove_unused_columns=False)
    trainer = hf.Trainer(model, arguments, lambda rows: row, compute_metrics=lambda found: seen.append(found) or {})
    loss = trainer.evaluate([{}])["eval_loss"]
    torch.testing.assert_close(torch.from_numpy(seen[0].predictions), model(**batch).logits)
    assert loss == pytest.approx(model(**row).loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fusion": "inline", "image_markup": "llava"},
        {"fusion": "inline", "max_tiles_per_side": 2},
        {"chat_template": "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"},
    ],
)
def test_the_assistant_mask_is_what_training_learns(backbones, settings):
    _, processor = backbones.compose(**settings)
    first, second = make_image(0), make_image(1, (40, 9))
    asked = [{"type": "image", "image": first}, {"type": "image", "image": second}, {"type": "text", "text": "What?"}]
    turns = [("user", asked), ("assistant", "A red circle"), ("user", "And?"), ("assistant", "the cross")]
    messages = [
        {"role": role, "content": [{"type": "text", "text": said}] if isinstance(said, str) else said}
        for role, said in turns
    ]
    parts = [Turn("user"), Picture(first), Picture(second), Text("What?", False)]
    parts += [part for role, said in turns[1:] for part in (Turn(role), Text(said, role == "assistant"))]
    expected = DocumentEncoder(processor, EncodingSettings()).whole(Document(tuple(parts)))
    options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template([messages, messages[:2]], **options, padding=True)
    assert batch["input_ids"][0].tolist() == expected.ids.tolist()
    assert batch["assistant_masks"][0].tolist() == expected.learned.tolist()
    assert processor.decode(batch["input_ids"][1][batch["assistant_masks"][1].bool()]).strip() == "A red circle</s>"
