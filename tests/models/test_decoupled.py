import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from m4 import DecoupledEmbedding, DecoupledLinear
from m4.errors import UsageError


@given(st.integers(1, 9), st.integers(1, 5), st.data())
def test_the_embedding_equals_one_dense_table(rows, added, data):
    ids = torch.tensor(data.draw(st.lists(st.integers(0, rows + added - 1), min_size=1)))
    embedding = DecoupledEmbedding(rows, added, 3)
    dense = torch.cat([embedding.weight, embedding.additional_embedding.weight]).detach().requires_grad_()
    before = ids.clone()
    for output in (embedding(ids), F.embedding(ids, dense)):
        output.square().sum().backward()
    assert_close(embedding(ids), dense[ids])
    assert_close(torch.cat([embedding.weight.grad, embedding.additional_embedding.weight.grad]), dense.grad)
    assert torch.equal(ids, before)


@pytest.mark.parametrize("bias", [True, False])
def test_the_linear_equals_one_dense_layer(bias):
    layer, x = DecoupledLinear(4, 5, 2, bias=bias), torch.randn(3, 4)
    biases = torch.cat([layer.bias, layer.additional_fc.bias]) if bias else None
    assert_close(layer(x), F.linear(x, torch.cat([layer.weight, layer.additional_fc.weight]), biases))


def test_with_nothing_added_they_are_the_plain_layers():
    pairs = [
        (DecoupledEmbedding(5, 0, 4), nn.Embedding(5, 4), torch.tensor([[4, 0]])),
        (DecoupledLinear(4, 5), nn.Linear(4, 5), torch.randn(2, 4)),
    ]
    for ours, plain, x in pairs:
        ours.load_state_dict(plain.state_dict())
        assert isinstance(ours, type(plain))
        assert torch.equal(ours(x), plain(x))


def test_ten_steps_with_decay_move_only_the_added_rows():
    model = nn.Sequential(DecoupledEmbedding(6, 2, 4, partially_freeze=True), DecoupledLinear(4, 6, 2))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5), torch.arange(8)
    for _ in range(10):
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before[name]) == ("additional" not in name)


def test_the_padding_row_gets_no_gradient():
    embedding = DecoupledEmbedding(6, 2, 4, padding_idx=3)
    embedding(torch.arange(8)).sum().backward()
    assert embedding.weight.grad.abs().sum(1).bool().tolist() == [True, True, True, False, True, True]
    with pytest.raises(ValueError, match="padding_idx"):
        DecoupledEmbedding(6, 2, 4, padding_idx=6)


@pytest.mark.parametrize("bad", [8, -1])
def test_an_id_outside_the_vocabulary_is_named(bad):
    with pytest.raises(UsageError, match=f"id {bad} .* 8 tokens.*tokenizer"):
        DecoupledEmbedding(6, 2, 4)(torch.tensor([1, bad]))
