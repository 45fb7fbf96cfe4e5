import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from m4 import VLOOMForCausalLM
from m4.config.settings import LoraSettings
from m4.families.lora import add_lora
from tests.distributed.test_engines import cut_back
from tests.runs import column, train, vloom
from tests.tiny import prompt

LORA = "model.lora={rank: 2, alpha: 6, backbones: [language, vision]}"


@pytest.mark.parametrize(("family", "kind"), [("llama", "dinov2"), ("gpt2", "test_vit"), ("mixtral", "open_clip")])
def test_adapters_train_resume_and_merge_to_what_peft_computes(backbones, config, tmp_path, family, kind):
    names = [
        f"model.language_model_name={backbones.language(family)}",
        f"model.vision_model_name={backbones.vision(kind)}",
    ]
    lines = train(config, tmp_path / "run", LORA, *names, "train.steps=5")
    cut_back(tmp_path / "run", tmp_path / "again", 4)
    assert column(train(config, tmp_path / "again", LORA, *names, "train.steps=5")) == column(lines)

    trained = load_file(next((tmp_path / "run/checkpoints/step-5").glob("weights-*")))
    unmerged, processor = backbones.compose(family, kind)
    add_lora(unmerged, LoraSettings(rank=2, alpha=6, backbones=["language", "vision"]), seed=0)
    moved = [name for name, weight in trained.items() if (weight - unmerged.get_parameter(name)).abs().max() > 1e-3]
    for words in (("language_model", "lora_B"), ("vision_model", "lora_B"), ("additional",), ("connector",)):
        assert any(all(word in name for word in words) for name in moved), words
    assert not unmerged.load_state_dict(trained, strict=False).unexpected_keys
    merged, batch = VLOOMForCausalLM.from_pretrained(tmp_path / "run/final"), prompt(processor, "<image>A photo")
    with torch.no_grad():
        assert_close(merged(**batch).logits, unmerged(**batch).logits, rtol=1e-4, atol=1e-4)


def test_mistakes_are_named(config, capsys):
    assert vloom("train", config, LORA, "model.freeze_text_layers=false") == 1
    assert "not frozen" in capsys.readouterr().err
    assert vloom("train", config, "model.lora={modules: [nothing]}") == 1
    assert "no linear layer" in capsys.readouterr().err
