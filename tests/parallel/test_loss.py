"""The fused loss equals autograd through full logits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lit_cp.loss.cross_entropy import FusedLoss
from lit_cp.parallel.model_spec import Projection


def by_autograd(head, hidden, targets):
    logits = head.linear(hidden).double() * head.scale
    logits = logits if head.softcap is None else head.softcap * torch.tanh(logits / head.softcap)
    return logits.log_softmax(1).gather(1, targets[:, None])[:, 0]


def case(tokens, bias=True, dtype=torch.float32, vocabulary=11, width=6):
    torch.manual_seed(tokens)
    hidden = (3 * torch.randn(tokens, width, dtype=dtype)).requires_grad_()
    return nn.Linear(width, vocabulary, bias, dtype=dtype), hidden, torch.randint(vocabulary, (tokens,))


@settings(max_examples=150)
@given(
    tokens=st.integers(0, 20),
    tile=st.none() | st.integers(1, 9),
    scale=st.sampled_from([1.0, 0.25, 3.0]),
    softcap=st.sampled_from([None, 2.0]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_values_and_gradients(tokens, tile, scale, softcap, flags):
    bias, summed, frozen = flags
    linear, hidden, targets = case(tokens, bias)
    head, factors = Projection(linear.requires_grad_(not frozen), scale, softcap), torch.randn(() if summed else tokens)
    leaves = [x for x in (hidden, *linear.parameters()) if x.requires_grad]
    found, expected = FusedLoss(head, tile)(hidden, targets, summed), by_autograd(head, hidden, targets).float()
    expected = expected.sum() if summed else expected
    torch.testing.assert_close(found, expected)
    wanted = torch.autograd.grad(expected, leaves, factors)
    for _ in range(2):  # a second backward pass finds what the first did
        gradients = torch.autograd.grad(found, leaves, factors, retain_graph=True)
        torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("summed", "frozen", "products"), [(True, False, 3), (False, True, 2), (False, False, 4)])
def test_logits_are_computed_once_unless_each_token_weighs_differently_on_a_trained_head(summed, frozen, products):
    linear, hidden, targets = case(20)
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a.numel() * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        FusedLoss(Projection(linear.requires_grad_(not frozen)), 8)(hidden, targets, summed).sum().backward()
    assert counter.get_total_flops() == products * 2 * 20 * linear.weight.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("summed", [True, False])
def test_in_16_bits_gradients_are_as_near_as_autograds(dtype, summed):
    linear, hidden, targets = case(600, vocabulary=50, width=16)
    targets[::2] = linear(hidden).argmax(1)[::2]
    head, leaves = Projection(linear, scale=4.0), [hidden, linear.weight, linear.bias]
    exact = torch.autograd.grad(by_autograd(head, hidden, targets).mean(), leaves)
    with torch.autocast("cpu", dtype):
        losses = [by_autograd(head, hidden, targets).mean(), FusedLoss(head, 16)(hidden, targets, summed).sum() / 600]
    for truth, plain, fused in zip(exact, *(torch.autograd.grad(loss, leaves) for loss in losses), strict=True):
        assert fused.dtype == torch.float32 and (fused - truth).norm() < 1.5 * (plain - truth).norm()
