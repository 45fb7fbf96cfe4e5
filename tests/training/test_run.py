"""Whole runs in one process."""

import json

import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.config.file import load_run
from m4.config.train import TrainSettings
from m4.training.preview import Preview
from m4.training.schedule import lr_factor
from tests.runs import ROOT, column, train, vloom, write_config, write_jsonl, write_pairs
from tests.tiny import FUSIONS, make_image, prompt


def test_the_smoke_config_learns_and_generates(tmp_path, capsys):
    lines = train(ROOT / "configs/smoke.yaml", tmp_path)
    assert column(lines, "step") == list(range(1, 41))
    assert lines[-1]["val_loss"] < lines[19]["val_loss"] < lines[0]["loss"] / 2
    assert "tokens/s" in capsys.readouterr().err
    make_image(0).save(tmp_path / "a.png")
    assert (
        vloom(
            "generate", tmp_path / "final", "--image", tmp_path / "a.png", "--prompt", "<image>A", "--max-new-tokens", 9
        )
        == 0
    )
    model, processor = (
        VLOOMForCausalLM.from_pretrained(tmp_path / "final"),
        VLOOMProcessor.from_pretrained(tmp_path / "final"),
    )
    batch = prompt(processor, "<image>A")
    continuation = model.generate(**batch, max_new_tokens=9)[0, batch.input_ids.shape[1] :]
    assert capsys.readouterr().out == processor.decode(continuation, skip_special_tokens=True) + "\n"
    answers = []
    for words in (["--chat", "--prompt", "What?"], ["--prompt", "User: <image>What?\nAssistant:"]):
        assert vloom("generate", tmp_path, "--image", tmp_path / "a.png", "--num-beams", 2, *words) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("fusion", FUSIONS)
def test_training_equals_a_plain_loop(backbones, tmp_path, fusion, device):
    """Every step has the same four documents, padded with EOS; the loop takes them one by one."""
    data = write_pairs(tmp_path / "pairs", 4)
    settings = {"steps": 4, "micro_batch_size": 3, "schedule": "constant", "weight_decay": 0, "max_grad_norm": 0.5}
    # With a smaller epsilon, Adam turns the rounding of tiny gradients into whole steps.
    settings["adam_eps"] = 1e-5
    config = write_config(
        tmp_path / "run.yaml",
        backbones,
        data,
        model={"fusion": fusion},
        data={"packing": False, "seq_len": 64},
        train=settings,
    )
    lines = train(config, tmp_path / "run")

    model, processor = backbones.compose(fusion=fusion)
    assert processor.tokenizer.pad_token == "</s>"
    texts = [line.split(",")[1] for line in (data / "metadata.csv").read_text().splitlines()[1:]]
    batches = [prompt(processor, f"<image>{text}</s>", seed=index) for index, text in enumerate(texts)]
    optimizer, first = (
        torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), 1e-5, weight_decay=0),
        processor.image_seq_len + 3,
    )
    for line in lines:
        logits = torch.cat([model(**batch).logits[0, first - 1 : -1] for batch in batches])
        loss = F.cross_entropy(logits, torch.cat([batch.input_ids[0, first:] for batch in batches]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=2e-4)
        assert line["tokens"] == sum(batch.input_ids.numel() for batch in batches)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_layout_never_changes_the_result(config, tmp_path, fusion, device):
    expected = train(config, tmp_path / "plain", f"model.fusion={fusion}")
    layouts = [
        ["train.micro_batch_size=3", "data.workers=2"],
        ["train.micro_batch_size=3", "data.workers=3"],
        [
            "train.activation_checkpointing=true",
            "train.micro_batch_size=4",
            "data.padding_side=left",
            "data.pad_to_length=40",
        ],
    ]
    for index, layout in enumerate(layouts):
        lines = train(config, tmp_path / str(index), f"model.fusion={fusion}", *layout)
        assert column(lines, "tokens") == column(expected, "tokens")
        assert column(lines) == pytest.approx(column(expected), abs=1e-4)


def test_frozen_weights_stay_bit_identical_and_each_part_has_its_rate(backbones, config, tmp_path):
    rates = ["model.freeze_vision_layers=false", "train.vision_lr=1e-5", "train.added_tokens_lr=1e-2", "train.steps=1"]
    train(config, tmp_path / "run", "train.weight_decay=0.01", *rates)
    before, after = backbones.compose()[0].state_dict(), load_file(tmp_path / "run/final/model.safetensors")

    def moved(part):
        return max((weight - before[name]).abs().max().item() for name, weight in after.items() if part in name)

    assert moved("language_model.model.layers") == moved("embed_tokens.weight") == 0
    # Adam's first step is the learning rate.
    assert [moved("vision_model"), moved("connector"), moved("additional")] == pytest.approx(
        [1e-5, 3e-3, 1e-2], rel=0.05
    )


def test_the_validation_loss_is_the_mean_over_its_tokens(backbones, config, tmp_path, device):
    texts = ["A photo of a red circle", "the cross", "a large blue triangle and a small one"]
    held_out = write_jsonl(tmp_path / "held_out.jsonl", [{"text": text} for text in texts])
    lines = train(config, tmp_path / "run", f"data.validation=[{held_out}]", "train.steps=2", "train.z_loss=0.1")
    model = VLOOMForCausalLM.from_pretrained(tmp_path / "run/final")
    batch = prompt(VLOOMProcessor.for_model(model), *(text + "</s>" for text in texts))
    assert_close(torch.tensor(lines[-1]["val_loss"]), model(**batch, labels=batch.input_ids).loss)
    assert lines[0]["objective"] > lines[0]["loss"] + 2


def test_a_family_that_cannot_pack_trains_padded_on_the_same_documents(backbones, config, tmp_path, capsys, device):
    common, bloom = ["model.fusion=inline", "train.steps=2"], f"model.language_model_name={backbones.language('bloom')}"
    lines = train(config, tmp_path / "bloom", bloom, *common)
    assert "cannot keep packed documents apart" in capsys.readouterr().err
    assert column(lines, "tokens") == column(train(config, tmp_path / "llama", *common), "tokens")
    assert max(column(lines, "padding_share")) > 0

    preview, model = Preview(load_run(config, [bloom, *common])), backbones.compose("bloom", fusion="inline")[0]
    losses = []
    for document in (segment for row in preview.rows(4) for segment in row.segments):
        ids, learned = torch.from_numpy(document.ids), document.learned[1:]
        pixels = (
            None
            if document.pixels is None
            else preview.encoder.image_processor.normalize(torch.from_numpy(document.pixels))
        )
        losses.append(
            F.cross_entropy(model(ids[None], pixel_values=pixels).logits[0, :-1], ids[1:], reduction="none")[learned]
        )
    assert lines[0]["loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_the_resolved_config_runs_again_and_the_vocabulary_settings_reach_the_model(config, tmp_path):
    lines = train(
        config, tmp_path / "a", "model.resize_token_embeddings_to_32x=true", "data.seq_len=300", "train.steps=2"
    )
    assert column(train(tmp_path / "a/config.yaml", tmp_path / "b")) == column(lines)
    assert yaml.safe_load((tmp_path / "a/config.yaml").read_text())["model"]["resize_token_embeddings_multiple"] == 32
    saved = json.loads((tmp_path / "a/final/config.json").read_text())["text_config"]
    assert (saved["vocab_size"], saved["max_position_embeddings"]) == (320, 300)


@pytest.mark.parametrize(("schedule", "middle"), [("cosine", 0.868198), ("linear", 0.775), ("constant", 1)])
def test_the_schedule(schedule, middle):
    settings = TrainSettings(output_dir="unused", steps=9, warmup_steps=4, schedule=schedule)
    factors = [lr_factor(settings, step) for step in (1, 4, 5, 6, 9)]
    assert factors == pytest.approx([0.25, 1, 1, middle, 1 if schedule == "constant" else 0.1])
