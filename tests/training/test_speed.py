"""Each fast path equals the plain one."""

from functools import partial

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from m4.models import vision
from m4.models.attention import blocks
from m4.training.families.flops import FlopCounter
from tests.runs import column, train
from tests.tiny import FAMILIES, gradients, pack, prompt


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("block", [1, 16])
def test_attention_by_document_equals_a_dense_mask(backbones, monkeypatch, family, block):
    monkeypatch.setitem(blocks.BLOCK_TOKENS, "cpu", block)
    model, processor = backbones.compose(family)
    assert model.traits.attends_by_document
    documents = [
        prompt(processor, text) for text in ("A", "<image>a red circle and a large blue triangle", "the", "a cross")
    ]
    rows = pack(*documents), pack(*reversed(documents))
    batch = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
    results, config = [], model.config.text_config
    for implementation in (config._attn_implementation, config._attn_implementation.removeprefix("vloom_")):
        config._attn_implementation = implementation
        output = model(**batch, labels=batch["input_ids"])
        output.loss.backward()
        results.append((output.token_losses, gradients(model)))
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_no_attention_spans_a_packed_row(backbones, monkeypatch):
    model, processor = backbones.compose(fusion="inline")
    monkeypatch.setitem(blocks.BLOCK_TOKENS, "cpu", 1)
    documents = [prompt(processor, text) for text in ("A photo of a", "the")]
    lengths, attend = set(), F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *a, **k: lengths.add(q.shape[2]) or attend(q, *a, **k)
    )
    model(**pack(*documents * 5))
    assert lengths == {document.input_ids.shape[1] for document in documents}


@pytest.fixture
def encoded(monkeypatch):
    """Collects how many pictures go through the encoder."""
    counts, encode = [], vision.encode
    monkeypatch.setattr(
        vision, "encode", lambda e, c, pixels: counts.append(len(pixels) * (not pixels.is_meta)) or encode(e, c, pixels)
    )
    return counts


def test_the_feature_cache_changes_no_loss_and_survives_damage(config, tmp_path, encoded):
    expected, cache = column(train(config, tmp_path / "plain")), tmp_path / "cache"

    def pictures_encoded(name, *overrides):
        encoded.clear()
        assert column(train(config, tmp_path / name, f"train.feature_cache={cache}", *overrides)) == pytest.approx(
            expected, abs=1e-5
        )
        return sum(encoded)

    assert pictures_encoded("cold") == len(list(cache.rglob("*.features"))) > 2
    assert pictures_encoded("warm") == 0
    first, second, *_ = cache.rglob("*.features")
    first.write_bytes(first.read_bytes()[:-99] + bytes(99)), second.write_bytes(b"")
    assert pictures_encoded("damaged") == 2


def test_the_feature_cache_is_bounded_and_knows_its_encoder(backbones, config, tmp_path, encoded, capsys):
    cache = tmp_path / "cache"
    options = f"train.feature_cache={cache}", "train.feature_cache_gb=6e-6"
    for kind in ("dinov2", "clip", "vit"):
        encoder = f"model.vision_model_name={backbones.vision(kind)}"
        assert column(train(config, tmp_path / kind, encoder, *options)) == pytest.approx(
            column(train(config, tmp_path / f"{kind}-plain", encoder)), abs=1e-5
        )
        assert 0 < sum(path.stat().st_size for path in cache.rglob("*.features")) <= 6000
    train(config, tmp_path / "tuned", *options, "model.freeze_vision_layers=false", "train.steps=1")
    assert "feature cache is off" in capsys.readouterr().err


def test_compiled_layers_and_the_profiler_change_no_loss(config, tmp_path, monkeypatch):
    expected = train(config, tmp_path / "plain", "train.steps=3")
    # The default backend would spend minutes in a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    lines = train(config, tmp_path / "run", "train.steps=3", "train.compile=true", "train.profile_steps=[3]")
    assert column(lines) == pytest.approx(column(expected), abs=1e-5)
    assert "Torch-Compiled Region" in (tmp_path / "run/profile/step-3.json").read_text()
    assert all(line["mfu"] > 0 and line["padding_share"] == 0 for line in lines)
    assert psutil.Process().memory_info().rss / 2 < lines[-1]["peak_gib"] * 2**30 < psutil.virtual_memory().total


def test_the_flops_counted_are_those_of_torchs_counter(backbones):
    model, processor = backbones.compose()
    batch = prompt(processor, "<image>" + "A photo of a red circle " * 9)
    with FlopCounterMode(display=False) as counter:
        model(**batch, labels=batch.input_ids).loss.backward()
    products = sum(
        count for operation, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(operation)
    )
    length = batch.input_ids.shape[1]
    assert FlopCounter(model).count(length, length - 1, 1, 1) == pytest.approx(products, rel=0.05)
