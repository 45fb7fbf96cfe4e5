"""A connector inside a wrapper still learns the shape of each image."""

import peft
import pytest
import torch
from torch.testing import assert_close

import m4
from tests.runs import vloom
from tests.tiny import make_image

NATIVE = {"image_fit": "native", "max_image_tokens": 12}
CONNECTORS = {
    "shuffle": {"fusion": "inline", "pixel_shuffle_factor": 2},
    "resampler": {"fusion": "inline", "use_resampler": True},
    "cross_attention": {"fusion": "cross_attention"},
}


def wide_and_tall(processor):
    images = [make_image(0, (32, 8)), make_image(1, (8, 32))]
    return processor(text="<image>a red<image>circle", images=images, return_tensors="pt")


@pytest.mark.parametrize("kind", CONNECTORS)
def test_pefts_wrapper_changes_no_logit(backbones, kind):
    model, processor = backbones.compose(**NATIVE, **CONNECTORS[kind])
    expected = model.eval()(**wide_and_tall(processor)).logits
    config = peft.LoraConfig(target_modules=r"language_model.*q_proj", modules_to_save=["connector"])
    wrapped = peft.get_peft_model(model, config).eval()
    assert isinstance(model.connector, peft.utils.ModulesToSaveWrapper)
    assert_close(wrapped(**wide_and_tall(processor)).logits, expected)
    assert_close(wrapped(**wide_and_tall(m4.VLOOMProcessor.for_model(model))).logits, expected)


def test_the_adapter_of_a_native_model_gives_the_runs_logits(backbones, tmp_path):
    base, processor = backbones.compose(**NATIVE, **CONNECTORS["shuffle"], decouple_vocabulary=True)
    for part in (base, processor):
        part.save_pretrained(tmp_path / "base")
    config = {
        "model": {"pretrained": str(tmp_path / "base"), "lora": {"rank": 2}},
        "data": {"seq_len": 64, "train": [{"image": make_image(0), "text": "a red circle"}]},
        "train": {"output_dir": tmp_path / "run", "steps": 1, "global_batch_size": 1, "lr": 0.05, "warmup_steps": 0},
    }
    inputs = wide_and_tall(processor)
    expected = m4.load(m4.train(config).final)[0](**inputs).logits
    assert not torch.allclose(base(**inputs).logits, expected, atol=0.01)
    assert vloom("export", tmp_path / "run", tmp_path / "adapter", "--format", "adapter") == 0
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    assert_close(adapted(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
