"""Every type of causal language model that transformers lists. `make test` runs a sample, `make test-families` all."""

import re

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.families.outcomes import TESTED, WORKING
from tests.families.shrinking import tiny_model
from tests.families.trial import try_family
from tests.runs import ROOT
from tests.tiny import FUSIONS

SAMPLE = {"granitemoehybrid", "gemma3n_text", "gemma4_text", "qwen3_moe", "deepseek_v3", "lfm2", "bert", "rwkv"}
SAMPLE |= {"falcon_h1", "roberta"}
KINDS = [
    pytest.param(kind, marks=[] if kind in SAMPLE else [pytest.mark.families])
    for kind in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
]


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_reloads_and_generates_or_is_refused_in_one_line(backbones, tmp_path, record_property, kind, fusion):
    stock = tiny_model(kind)
    if stock is None:
        assert kind not in TESTED, "its tiny model can no longer be built"
        record_property("family", (kind, fusion, "unbuilt"))
        pytest.skip("no tiny model of it could be built")
    refusal = try_family(stock, backbones.vision(), fusion, tmp_path)
    record_property("family", (kind, fusion, refusal))
    assert (refusal is None) == (kind in WORKING[fusion]), refusal or "it works, so list it in outcomes.py"


def test_the_manual_gives_the_same_outcomes():
    manual = " ".join((ROOT / "docs/models.md").read_text().split())
    inline, crossed = WORKING["inline"], WORKING["cross_attention"]
    assert f"Of {len(TESTED)} types, {len(inline)} work with `fusion: inline` and {len(crossed)} with cross" in manual
    for row, expected in {"in both fusions": TESTED - inline, "with cross-attention only": inline - crossed}.items():
        assert set(re.findall(r"`(.+?)`", re.search(rf"\| {row} \|(.+?)\|", manual)[1])) == expected
