"""Users' connectors and architectures in Python: building them, and loading them only when they are named."""

import json
import shutil
import textwrap

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import m4
from m4 import VLOOMConfig, VLOOMForCausalLM, VLOOMProcessor
from m4.errors import UsageError
from tests import own_parts
from tests.runs import vloom
from tests.tiny import CONNECTOR, FUSIONS, TOKENS, make_image, prompt


def greedy_by_hand(model, batch, count):
    ids = batch["input_ids"]
    for _ in range(count):
        logits = model(ids, pixel_values=batch.get("pixel_values")).logits[:, -1, :TOKENS]
        ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], dim=1)
    return ids[0, -count:]


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_connector_starts_as_its_constructor_says_and_comes_back_whole(backbones, tmp_path, fusion):
    model, processor = backbones.compose(fusion=fusion, connector=own_parts.Queries, connector_params={"count": 5})
    assert_close(model.connector.out.weight, torch.eye(32, 24))
    assert (model.connector.out.bias == 0.25).all() and 0.4 < model.connector.queries.std() < 0.6
    assert processor.image_seq_len == (5 if fusion == "inline" else 1)
    model.save_pretrained(tmp_path)
    batch = prompt(processor, "<image>A photo")
    for way in (
        {"connector": own_parts.Queries},
        {"trust_remote_code": True},
        {"trust_remote_code": True, "device_map": "cpu"},
    ):
        assert_close(VLOOMForCausalLM.from_pretrained(tmp_path, **way)(**batch).logits, model(**batch).logits)


def test_a_subclass_that_puts_in_a_connector_gets_its_token_count_and_its_initial_values(backbones):
    model, processor = backbones.compose(fusion="inline", architecture=own_parts.PutsInAConnector)
    assert processor.image_seq_len == 5 and (model.connector.out.bias == 0.25).all()
    assert model.generate(**prompt(processor, "<image>A"), max_new_tokens=2, min_new_tokens=2).shape[1] == 8 + 1 + 2

    model, stale = backbones.compose(fusion="inline")
    model.connector = own_parts.Queries(24, 32, count=7)
    assert VLOOMProcessor.for_model(model).image_seq_len == 7
    with pytest.raises(UsageError, match="this model's VLOOMProcessor"):
        model(**prompt(stale, "<image>A"))


@pytest.mark.parametrize("name", ["PassesThrough", "AddsALoss", "InvertsImages", "Plain"])
def test_generation_is_what_the_forward_pass_says(backbones, name):
    model, processor = backbones.compose(architecture=getattr(own_parts, name), fusion="inline")
    texts = "<image><image>A photo of", "the", "<image>A"
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "suppress_tokens": [TOKENS, TOKENS + 1]}
    together = model.generate(**prompt(processor, *texts), **options)
    for row, text, seed in zip(together, texts, (0, 2, 2), strict=True):
        assert_close(row[-5:], greedy_by_hand(model, prompt(processor, text, seed=seed), 5))
    assert model.generate(**prompt(processor, texts[0]), **options, num_beams=2).shape == together[:1].shape


def test_a_subclass_has_the_stock_models_weights_and_its_own_as_it_set_them(backbones):
    stock, own = (
        backbones.compose()[0].state_dict(),
        backbones.compose(architecture=own_parts.AddsALoss)[0].state_dict(),
    )
    assert_close({name: own[name] for name in stock}, stock, rtol=0, atol=0)
    assert (own["extra.weight"] == 0.5).all()


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_freezing_holds_on_the_base_class(backbones, family):
    def trained(**settings):
        model, _ = backbones.compose(family, architecture=own_parts.Plain, **settings)
        assert not model.train().vision_model.training or "freeze_vision_layers" in settings
        return {name for name, weight in model.named_parameters() if weight.requires_grad}

    bridge = {"bridge.weight", "bridge.bias"}
    assert trained() == bridge and not trained(freeze_connector=True)
    assert {name.split(".")[0] for name in trained(freeze_vision_layers=False)} == {"bridge", "vision_model"}
    assert any("layers.0" in name for name in trained(freeze_text_layers=False))
    added = trained(added_tokens=["<mine>"]) - bridge
    assert added and all(".additional_" in name for name in added)

    dense, processor = backbones.compose(family, architecture=own_parts.Plain)
    split, _ = backbones.compose(family, architecture=own_parts.Plain, decouple_vocabulary=True)
    assert_close(split(**prompt(processor, "<image>A")).logits, dense(**prompt(processor, "<image>A")).logits)


@pytest.fixture
def saved(backbones, tmp_path):
    """A model whose class imports a file beside it, and leaves a mark when it is run. The originals are gone."""
    source, name = tmp_path / "source", tmp_path.name.replace("-", "_")
    source.mkdir()
    (source / f"helper_{name}.py").write_text("FACTOR = 3\n")
    code = f"""
        from pathlib import Path
        from helper_{name} import FACTOR
        from m4 import VLOOMForCausalLM
        Path({str(tmp_path / "ran")!r}).touch()
        class Mine(VLOOMForCausalLM):
            def encode_images(self, pixel_values):
                return FACTOR * super().encode_images(pixel_values)
    """
    (source / "mine.py").write_text(textwrap.dedent(code))
    model, processor = backbones.compose(architecture=f"{source}/mine.py:Mine", fusion="inline")
    model.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "model")
    shutil.rmtree(source)
    (tmp_path / "ran").unlink()
    # Or this process would know the class already.
    with (tmp_path / "model/mine.py").open("a") as file:
        file.write("# A copy.\n")
    return model, processor, tmp_path / "model"


def test_saved_code_runs_only_when_it_is_trusted(saved, tmp_path, capsys):
    model, processor, folder = saved
    assert json.loads((folder / "config.json").read_text())["architecture"] == "mine.py:Mine"
    assert len(list(folder.glob("helper_*.py"))) == 1
    for load in (
        VLOOMForCausalLM.from_pretrained,
        hf.AutoModelForImageTextToText.from_pretrained,
        m4.load,
        VLOOMForCausalLM.from_config,
        lambda path: VLOOMForCausalLM.from_config(VLOOMConfig.from_json_file(path / "config.json")),
    ):
        with pytest.raises(UsageError, match=r"mine\.py:Mine.*--trust-remote-code"):
            load(folder)
    with pytest.raises(UsageError, match=r"mine\.py:Mine"):
        hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(folder))
    make_image(0).save(tmp_path / "0.png")
    commands = [
        ["generate", folder, "--image", tmp_path / "0.png", "--max-new-tokens", 2],
        ["eval", folder, "builtin:shapes/test", "--task", "classify", "--limit", 2],
        ["export", folder, tmp_path / "out"],
    ]
    for command in (*commands, ["chat", folder]):
        assert vloom(*command) == 1 and "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()

    assert [vloom(*command, "--trust-remote-code") for command in commands] == [0, 0, 0]
    batch = prompt(processor, "<image>A")
    for loaded in (m4.load(tmp_path / "out", trust_remote_code=True)[0], type(model).from_pretrained(folder)):
        assert type(loaded).__name__ == "Mine"
        assert_close(loaded(**batch).logits, model(**batch).logits)
    assert not list(tmp_path.rglob("__pycache__"))
    assert vloom("export", folder, tmp_path / "stock", "--format", "idefics3", "--trust-remote-code") == 1
    assert "model.architecture is Mine" in capsys.readouterr().err


def test_a_subclass_that_the_first_release_saved_is_never_taken_for_the_stock_model(backbones, tmp_path):
    model, _ = backbones.compose(architecture=own_parts.PutsInAConnector, fusion="inline")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    old = {key: value for key, value in config.items() if key not in ("architecture", "connector_tokens")}
    (tmp_path / "config.json").write_text(json.dumps(old | {"format_version": 1}))
    with pytest.raises(UsageError, match=r"PutsInAConnector\.from_pretrained"):
        VLOOMForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    with pytest.raises(UsageError, match="no weights for connector"):
        VLOOMForCausalLM.from_pretrained(tmp_path, architecture=VLOOMForCausalLM)
    assert_close(own_parts.PutsInAConnector.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("way", [{}, {"device_map": "cpu"}])
def test_a_subclass_may_add_weights_to_a_saved_model_and_they_are_named(backbones, tmp_path, caplog, way):
    backbones.compose()[0].save_pretrained(tmp_path)
    assert (own_parts.AddsALoss.from_pretrained(tmp_path, **way).extra.weight == 0.5).all()
    assert "start anew: extra.bias, extra.weight" in caplog.text
    weights = load_file(tmp_path / "model.safetensors")
    del weights["language_model.model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"no weights for language_model\.model\.norm"):
        own_parts.AddsALoss.from_pretrained(tmp_path, **way)


def test_an_edited_file_is_read_again_and_a_folder_is_not_taken_for_a_module(backbones, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "mine.py").write_text("import torch, my_value\nclass Mine(torch.nn.Linear): value = my_value.VALUE\n")
    for value in (1, 2):
        (tmp_path / "my_value.py").write_text(f"VALUE = {value}\n")
        config = VLOOMConfig(vision_model_name=backbones.vision(), connector=f"{tmp_path}/mine.py:Mine", **CONNECTOR)
        assert VLOOMForCausalLM.from_pretrained_models(backbones.language(), config=config).connector.value == value
