"""Attention by boundaries, against each sequence by itself."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

from m4.compat.transformers import set_attention
from m4.devices import send
from m4.errors import UsageError
from m4.models.attention import attend, blocks, kernel
from m4.models.attention.masks import Boundaries, VarlenMask
from tests.tiny import FAMILIES, FUSIONS, gradients, pack, prompt

TEXTS = "A", "<image>a red circle and a large blue triangle and the yellow cross", "the", "a<image> cross"


def with_labels(batch, device="cpu"):
    return send({**batch, "labels": batch["input_ids"]}, torch.device(device))


@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(1, 9)), min_size=1, max_size=6),
    st.sampled_from([0, 1, 5, None, "images"]),
    st.booleans(),
)
def test_blocks_equal_the_formula(sizes, window, all_alike):
    queries, keys = (Boundaries.of(lengths) for lengths in zip(*(sizes[:1] * 3 if all_alike else sizes), strict=True))
    varlen_mask = (
        VarlenMask(queries, keys) if window == "images" else VarlenMask(queries, queries, True, window or None)
    )
    query, (key, value) = torch.randn(sum(queries.lengths), 4, 8), torch.randn(2, sum(varlen_mask.keys.lengths), 2, 8)
    assert_close(attend(query, key, value, varlen_mask, 0.3), kernel.reference(query, key, value, varlen_mask, 0.3))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("block", "dtype"), [(1, torch.float32), (16, torch.float32), (16, torch.bfloat16)])
def test_two_packed_rows_equal_their_documents_alone(backbones, monkeypatch, device, family, block, dtype):
    monkeypatch.setitem(blocks.BLOCK_TOKENS, device.type, block)
    model, processor = backbones.compose(family, dtype=dtype)
    assert model.traits.attends_by_document
    alone = deepcopy(model).float()
    set_attention(alone.config.text_config, "eager")
    documents = [prompt(processor, text) for text in TEXTS]
    logits = [alone(**document).logits[0, :-1] for document in documents]
    losses = [
        F.cross_entropy(found, d.input_ids[0, 1:], reduction="none") for found, d in zip(logits, documents, strict=True)
    ]
    torch.cat(losses).mean().backward()
    expected = torch.stack([torch.cat([F.pad(loss, (1, 0)) for loss in row]) for row in (losses, losses[::-1])])

    rows = pack(*documents), pack(*reversed(documents))
    output = model.to(device)(**with_labels({key: torch.cat([row[key] for row in rows]) for key in rows[0]}, device))
    output.loss.backward()
    if dtype == torch.float32:
        assert_close(
            (output.token_losses, gradients(model)),
            (expected, gradients(alone)),
            rtol=1e-3,
            atol=1e-4,
            check_device=False,
        )
    else:
        assert (output.token_losses.cpu() - expected).abs().mean() < 0.05


def test_no_attention_spans_a_packed_row(backbones, monkeypatch):
    model, processor = backbones.compose(fusion="inline")
    monkeypatch.setitem(blocks.BLOCK_TOKENS, "cpu", 1)
    documents = [prompt(processor, text) for text in ("A photo of a", "the")]
    lengths, sdpa = set(), F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *a, **k: lengths.add(q.shape[2]) or sdpa(q, *a, **k)
    )
    model(**pack(*documents * 5))
    assert lengths == {document.input_ids.shape[1] for document in documents}


def test_flash_attention_is_given_the_boundaries_of_all_rows(backbones):
    def flash(layer, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, scaling, **_):
        documents = Boundaries.of(cu_seq_lens_q.diff().tolist())
        assert mask is None and torch.equal(cu_seq_lens_q, cu_seq_lens_k) and cu_seq_lens_q.dtype == torch.int32
        assert max_length_q == max_length_k == documents.longest
        flat = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
        return kernel.reference(*flat, VarlenMask(documents, documents, True), scaling).unflatten(
            0, (len(query), -1)
        ), None

    AttentionInterface.register("stand_in_flash", flash)
    AttentionMaskInterface.register("stand_in_flash", flash_attention_mask)
    model, processor = backbones.compose()
    documents = [prompt(processor, text) for text in TEXTS]
    batches = [with_labels(pack(*documents)), with_labels(prompt(processor, *TEXTS))]
    expected = [model(**batch).token_losses for batch in batches]
    set_attention(model.config.text_config, "stand_in_flash")
    assert_close([model(**batch).token_losses for batch in batches], expected, rtol=1e-4, atol=1e-4)


def test_a_row_that_llama_4_would_scale_by_place_is_refused(backbones):
    model, processor = backbones.compose("llama4_text", language_model_params={"floor_scale": 12})
    with pytest.raises(UsageError, match="11 tokens at most"):
        model(**pack(*[prompt(processor, "A photo of a red circle")] * 4))


def test_a_kernel_that_is_wrong_or_fails_is_not_used(monkeypatch):
    def forgets_the_window(query, key, value, varlen_mask, scale):
        return attend(query, key, value, VarlenMask(varlen_mask.queries, varlen_mask.keys, varlen_mask.causal), scale)

    def fails(*_, **__):
        raise RuntimeError("no kernel image")

    measure, cpu = kernel.largest_error, torch.device("cpu")
    monkeypatch.setattr(kernel, "FAULTS", {})
    for index, back_end in enumerate((attend, forgets_the_window, fails)):
        monkeypatch.setattr(kernel, "largest_error", lambda *_, tried=back_end: measure(tried, cpu, torch.bfloat16))
        kernel.check(torch.device("cuda", index))
    assert kernel.FAULTS[0] is None and "off by" in kernel.FAULTS[1] and "no kernel image" in kernel.FAULTS[2]


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}]
)
def test_generation_on_the_device_is_the_cpus(backbones, device, fusion, options):
    model, processor = backbones.compose(fusion=fusion, hide_image_after_eos=True)
    batch, options = prompt(processor, *TEXTS), options | {"max_new_tokens": 5}
    expected = model.generate(**batch, **options, **{"use_cache": False} if "num_beams" in options else {})
    assert torch.equal(model.to(device).generate(**batch.to(device), **options).cpu(), expected)


def test_cross_attention_takes_as_many_vectors_as_the_connector_gives(backbones):
    model, processor = backbones.compose()
    batch = prompt(processor, *TEXTS)
    expected = model(**batch).logits
    # Attention over each key twice is attention over each once.
    model.connector.register_forward_hook(lambda _, __, vectors: vectors.repeat(1, 2, 1))
    assert_close(model(**batch).logits, expected, rtol=1e-4, atol=1e-5)
