"""Frozen backbones in NF4 and int8."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import m4
from tests.distributed.test_engines import cut_back
from tests.runs import column, train, vloom
from tests.stock_models import save_stock
from tests.tiny import make_language_model, make_tokenizer


@pytest.fixture
def wide(tmp_path):
    """NF4 needs layers of 64 inputs."""
    torch.manual_seed(0)
    for part in (
        make_language_model(
            "llama", hidden_size=64, intermediate_size=128, num_hidden_layers=2, initializer_range=0.05
        ),
        make_tokenizer(),
    ):
        part.save_pretrained(tmp_path / "wide")
    return tmp_path / "wide"


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_it_learns_nearly_the_same_resumes_and_is_merged_into_the_unquantised_weights(
    config, wide, tmp_path, kind, capsys
):
    words = [f"model.language_model_name={wide}", "model.lora={rank: 2, modules: [q_proj]}", "train.validate_every=2"]
    words += [
        f"data.validation=[{tmp_path / 'documents'}]",
        "data.validation_documents=4",
        "train.validation_samples=0",
    ]
    exact = column(train(config, tmp_path / "exact", *words))
    lines = column(train(config, tmp_path / "run", *words, f"model.quantize={kind}"))
    assert lines == pytest.approx(exact, abs=0.1) and lines != pytest.approx(exact, abs=1e-4)
    stored = {name for file in (tmp_path / "run/frozen").glob("*.safetensors") for name in load_file(file)}
    assert not [name for name in stored if "language_model" in name and "_proj" in name]

    original, final = (
        load_file(wide / "model.safetensors"),
        m4.load(tmp_path / "run/final")[0].language_model.state_dict(),
    )
    assert {name for name in original if not torch.equal(original[name], final[name])} == {
        name for name in original if "q_proj" in name
    }
    cut_back(tmp_path / "run", tmp_path / "again", 4)
    assert vloom("train", config, f"train.output_dir={tmp_path / 'again'}", *words) == 1
    assert f"model.quantize was {kind!r} and is None" in capsys.readouterr().err
    assert column(train(shutil.copy(tmp_path / "run/config.yaml", tmp_path / "own.yaml"), tmp_path / "again")) == lines

    original["model.layers.0.mlp.up_proj.weight"][0, 0] += 1
    save_file({name: value.clone() for name, value in original.items()}, wide / "other")
    (wide / "other").replace(wide / "model.safetensors")
    assert vloom("export", tmp_path / "run", tmp_path / "out") == 1
    assert "up_proj.weight of " in capsys.readouterr().err


def test_a_stock_model_with_only_its_projector_training(config, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tests.stock_models.GATED", {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    )
    model, _ = save_stock("llava", tmp_path / "llava")
    words = f"model={{pretrained: {tmp_path / 'llava'}}}", "data.seq_len=64", "train.steps=3"
    exact, lines = (
        column(train(config, tmp_path / kind, *words, f"model.quantize={kind}")) for kind in ("null", "nf4")
    )
    assert lines == pytest.approx(exact, rel=0.05) and lines != exact
    assert torch.equal(
        *(
            each.model.language_model.layers[0].mlp.up_proj.weight
            for each in (model, m4.load(tmp_path / "nf4/final")[0])
        )
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [("train.zero_stage=3", "under ZeRO"), ("model.freeze_text_layers=false", "no frozen backbone")],
)
def test_where_it_cannot_work_it_is_refused(config, wide, capsys, change, cause):
    assert vloom("train", config, f"model.language_model_name={wide}", "model.quantize=nf4", change) == 1
    assert cause in capsys.readouterr().err
