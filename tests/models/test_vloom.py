"""The composed model's forward pass, loss and generation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TextIteratorStreamer

from m4 import VLOOMConfig
from m4.errors import UsageError
from m4.models.attention import attend
from m4.models.fusion.cross_attention import CrossAttentionFusion, latest_image
from m4.models.language import loss
from m4.models.language.traits import LanguageTraits
from tests.tiny import FUSIONS, TOKENS, gradients, pack, prompt

TEXTS = [
    "A photo of a small green square",
    "<image>A red",
    "the<image><image> yellow cross and<image> a circle",
    "<image>",
]


@pytest.fixture(params=FUSIONS)
def composed(request, backbones):
    return backbones.compose(fusion=request.param)


def with_labels(batch):
    return {**batch, "labels": batch["input_ids"]}


@pytest.mark.parametrize("side", ["left", "right"])
def test_one_padded_batch_four_single_ones_and_a_pack_give_one_gradient(composed, side):
    model, processor = composed
    together = prompt(processor, *TEXTS, padding_side=side)
    model(**with_labels(together)).loss.backward()
    expected = gradients(model)
    seeds = [0, 0, 1, 4]
    singles = [prompt(processor, text, seed=seed) for text, seed in zip(TEXTS, seeds, strict=True)]
    for single in singles:
        model(**with_labels(single), num_items_in_batch=together.attention_mask.sum() - 4).loss.backward()
    assert_close(gradients(model), expected, rtol=1e-4, atol=1e-5)
    model(**with_labels(pack(*singles))).loss.backward()
    assert_close(gradients(model), expected, rtol=1e-4, atol=1e-5)


def test_a_mask_or_a_cache_request_does_not_undo_packing(composed):
    model, processor = composed
    second = prompt(processor, "A photo")
    packed = pack(prompt(processor, "<image>A red"), second)
    logits = model(**packed, attention_mask=torch.ones_like(packed["input_ids"]), use_cache=True).logits
    assert_close(logits[:, -second.input_ids.shape[1] :], model(**second).logits, rtol=1e-4, atol=1e-5)


def test_a_row_with_nothing_to_learn_gives_zero_not_nan(composed):
    model, processor = composed
    batch = prompt(processor, "<image>A photo")
    output = model(**batch, labels=torch.full_like(batch.input_ids, -100))
    output.loss.backward()
    assert output.loss == 0
    assert all(not gradient.any() for gradient in gradients(model).values())


@pytest.mark.parametrize("plain_head", [True, False])
def test_the_chunked_loss_with_weights_and_z_loss_equals_the_dense_formula(backbones, monkeypatch, plain_head):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 3 * TOKENS + 50)
    model, processor = backbones.compose("gemma2", freeze_text_layers=False)
    if not plain_head:
        model.traits = LanguageTraits(isolates_documents=True, logit_transform=None)
    batch = prompt(processor, TEXTS[2])
    labels, weights = batch.input_ids.masked_fill(batch.input_ids >= TOKENS, -100), torch.rand(batch.input_ids.shape)
    output = model(**batch, labels=labels, loss_weights=weights, z_loss=0.1)
    output.loss.backward()
    chunked = gradients(model)

    logits, learned = model(**batch).logits[0, :-1], labels[0, 1:] != -100
    losses = F.cross_entropy(logits, labels[0, 1:], reduction="none")
    expected = (weights[0, 1:] * (losses + 0.1 * logits.logsumexp(-1) ** 2))[learned].mean()
    expected.backward()
    assert_close(output.loss, expected)
    assert_close(output.token_losses[0, 1:], losses)
    assert_close(chunked, gradients(model), rtol=1e-4, atol=1e-5)


def test_the_logits_never_exist_at_once_and_the_frozen_encoder_keeps_no_graph(backbones, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 4 * (TOKENS + 2))
    model, processor = backbones.compose()
    batch, most_rows, seen = prompt(processor, *TEXTS), [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (TOKENS + 2,):
                most_rows.append(result.numel() // (TOKENS + 2))
            return result

    model.vision_model.register_forward_hook(lambda _, __, out: seen.append((len(out[0]), torch.is_grad_enabled())))
    with Watch():
        model.train()(**with_labels(batch)).loss.backward()
    assert max(most_rows) == 4
    assert seen == [(5, False)]


@given(st.lists(st.lists(st.sampled_from("ttttis"), min_size=150, max_size=150), min_size=1, max_size=2))
def test_attention_to_the_latest_image_equals_a_masked_dense_one(rows):
    """t is text, i an image, s a document's start."""
    expected_index, count = [], 0
    for row in rows:
        seen = -1
        for kind in row:
            seen, count = {"t": (seen, count), "i": (count, count + 1), "s": (-1, count)}[kind]
            expected_index.append(seen)
    is_image, starts = (torch.tensor([[kind == wanted for kind in row] for row in rows]) for wanted in "is")
    index = latest_image(is_image, starts)
    assert index.flatten().tolist() == expected_index

    queries, (keys, values) = torch.randn(*index.shape, 2, 4), torch.randn(2, count + 1, 2, 3, 4)
    mask = index.flatten()[:, None] == torch.arange(count + 1).repeat_interleave(3)
    keys_in_a_row, values_in_a_row = (states.transpose(0, 1).flatten(1, 2) for states in (keys, values))
    dense = F.scaled_dot_product_attention(queries.flatten(0, 1).transpose(0, 1), keys_in_a_row, values_in_a_row, mask)
    seen = CrossAttentionFusion(VLOOMConfig()).places(index).image_mask((3,) * (count + 1))
    keys, values = (states.transpose(1, 2).flatten(0, 1)[seen.vectors] for states in (keys, values))
    attended = attend(queries.flatten(0, 1), keys, values, seen.varlen_mask)
    assert_close(attended * seen.sees.view(-1, 1, 1), dense.transpose(0, 1))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}])
def test_generation_is_the_same_batched_or_single_cached_or_not(composed, options):
    model, processor = composed
    options = options | {"max_new_tokens": 6, "min_new_tokens": 6}
    batch = prompt(processor, *TEXTS)
    together = model.generate(**batch, **options)[:, -6:]
    assert torch.equal(model.generate(**batch, **options, use_cache=False)[:, -6:], together)
    singles = [prompt(processor, text, seed=seed) for text, seed in zip(TEXTS, [0, 0, 1, 4], strict=True)]
    assert torch.equal(torch.cat([model.generate(**single, **options)[:, -6:] for single in singles]), together)


def test_other_caches_and_chunked_prefill(composed):
    model, processor = composed
    batch = prompt(processor, *TEXTS)
    expected = model.generate(**batch, max_new_tokens=4)
    for options in ({"cache_implementation": "static"}, {"prefill_chunk_size": 4}):
        assert torch.equal(model.generate(**batch, max_new_tokens=4, **options), expected)


def test_streaming_and_one_encoding_for_a_generation(composed):
    model, processor = composed
    batch, calls = prompt(processor, "<image>A"), []
    for module in [model.vision_model, *(block.k_proj for block in model.cross_attention)]:
        module.register_forward_hook(lambda module, *_: calls.append(module))
    streamer = TextIteratorStreamer(processor.tokenizer, skip_prompt=True)
    output = model.generate(**batch, max_new_tokens=8, streamer=streamer)
    assert "".join(streamer) == processor.decode(output[0, batch.input_ids.shape[1] :])
    assert len(calls) == len(set(calls)) == 1 + len(model.cross_attention)


def test_continuing_from_a_cache_by_hand_keeps_the_images(composed):
    model, processor = composed
    batch = prompt(processor, "<image>A photo of a<image> red circle")
    ids, pixels, middle = batch.input_ids, batch.pixel_values, processor.image_seq_len + 4
    cache = model(ids[:, :middle], pixel_values=pixels[:1], use_cache=True).cache
    second = model(ids[:, middle:-1], pixel_values=pixels[1:], cache=cache).logits
    last = model(ids[:, -1:], cache=cache).logits
    assert_close(torch.cat([second, last], dim=1), model(**batch).logits[:, middle:], rtol=1e-4, atol=1e-5)


def test_a_copy_runs_its_own_blocks(backbones):
    model, processor = backbones.compose()
    batch, twin = prompt(processor, "<image>A"), copy.deepcopy(model)
    expected = model(**batch).logits
    model.cross_attention[0].alpha_dense.data.zero_()
    assert torch.equal(twin(**batch).logits, expected)


def test_mistakes_are_named(composed):
    model, processor = composed
    batch = prompt(processor, "<image>A photo", "A")
    with pytest.raises(UsageError, match="<image> tokens for 0 images"):
        model(batch.input_ids)
    with pytest.raises(UsageError, match=r"id 999 .* 302 tokens.*tokenizer"):
        model(torch.tensor([[1, 999]]))
    with pytest.raises(UsageError, match="Label 999"):
        model(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 999]]))
    with pytest.raises(UsageError, match="left"):
        model.generate(**prompt(processor, "<image>A photo", "A", padding_side="right"))
