"""The linear layers for AMD's processors, against torch's own."""

import copy
import random
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from m4.compat.torch import has_onednn
from m4.models.products import faster_products, linear

pytestmark = pytest.mark.skipif(not has_onednn(), reason="torch has no oneDNN for this processor")


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr("m4.models.products.IS_FASTER", True)


def goes_through_onednn(outputs):
    return any("_Product" in step.name() for step, _ in outputs.grad_fn.next_functions if step)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_those_of_torch(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    width, height = draw.randint(256, 300), draw.randint(256, 300)
    leading = [draw.randint(1, 5) for _ in range(seed % 4)]
    stored = torch.randn(2 * width, *leading, requires_grad=True)
    weight = nn.Parameter(torch.randn(width, height).T if seed % 3 else torch.randn(height, width), seed < 8)
    bias = nn.Parameter(torch.randn(height)) if seed % 2 else None
    trained = [tensor for tensor in (stored, weight, bias) if tensor is not None and tensor.requires_grad]
    results = []
    for product in (linear, F.linear):
        outputs = product(stored[::2].movedim(0, -1), weight, bias)
        assert goes_through_onednn(outputs) == (product is linear)
        # Some architectures scale or activate a layer's output in place.
        outputs.mul_(0.1).tanh_()
        results.append([outputs, *torch.autograd.grad(outputs.sum(), trained)])
        with torch.no_grad():
            results[-1].append(product(stored[::2].movedim(0, -1), weight, bias))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("leading", [(), (1, 1), (3, 1), (2, 2), (5,)])
def test_a_few_rows_in_slices_give_torchs_outputs(threads, leading, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "bmm", batched := Mock(wraps=torch.bmm))
    layer, inputs = nn.Linear(256, 300, bias=threads == 2), torch.randn(*leading, 512)[..., ::2]
    with torch.no_grad():
        outputs = linear(inputs, layer.weight, layer.bias)
        torch.testing.assert_close(outputs, layer(inputs), atol=1e-5, rtol=1e-5)
    assert outputs.is_contiguous() and batched.called == (threads != 7 and leading != (5,))


def test_a_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    with faster_products(model):
        with faster_products(model):
            pass
        assert goes_through_onednn(model(torch.ones(2, 256)))
    assert not goes_through_onednn(model(torch.ones(2, 256)))


def test_a_copy_made_during_training_uses_its_own_weights():
    layer = nn.Linear(256, 256, bias=False)
    with faster_products(layer):
        average = copy.deepcopy(layer)
        nn.init.zeros_(average.weight)
        assert layer(torch.ones(256)).any() and not average(torch.ones(256)).any()


def test_autocast_and_empty_inputs_are_left_to_torch():
    weight = nn.Parameter(torch.randn(256, 256))
    assert linear(torch.ones(0, 256), weight, None).shape == (0, 256)
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(torch.ones(1, 256), weight, None).dtype == torch.bfloat16
