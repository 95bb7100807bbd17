"""Offloaded activations come back unchanged, from an arena that is no larger than what was ever in it at once."""

import copy
import gc
import mmap
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lit_cp.parallel import pinned_memory
from lit_cp.parallel.activation_checkpointing import Recomputation
from lit_cp.parallel.host_memory import HostMemory, HostMemoryError
from lit_cp.parallel.options import Keep

CPU, LAYERS, WIDTH = torch.device("cpu"), 3, 256
A_TOKEN = LAYERS * WIDTH * 4  # bytes that are offloaded


class Offloaded:
    """Layers whose inputs are offloaded, beside a copy of them that is plain."""

    def __init__(self):
        torch.manual_seed(0)
        self.plain = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))
        self.layers, self.recomputation = copy.deepcopy(self.plain), Recomputation(CPU)
        self.arena = self.recomputation._offload.arena

    def loss(self, x):
        for layer in self.layers:
            x = self.recomputation(Keep.ON_HOST, layer, x)
        return x.square().sum()

    def assert_gradients_of(self, *batches):
        for x in batches:
            self.plain(x).square().sum().backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (self.layers, self.plain)))


@settings(deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 9000)), max_size=40))
def test_any_order_of_sizes_keeps_every_byte_and_wastes_little(changes):
    arena, slots, most = pinned_memory.Arena(CPU), {}, 0
    with mock.patch.object(pinned_memory, "host_memory", lambda: HostMemory(2**30, 2**30, "the host")):
        for slot, size in changes:
            slots.pop(slot, None)
            slots[slot] = (torch.randint(256, (size,), dtype=torch.uint8), arena.allocate(size))
            slots[slot][1].copy_from(slots[slot][0])
            most = max(most, sum(len(values) + 511 for values, _ in slots.values()))
    for values, allocation in slots.values():
        allocation.copy_to(found := torch.zeros_like(values))
        assert torch.equal(found, values)
    assert arena.nbytes <= most + 9216 // 8 + mmap.PAGESIZE


def test_lengths_that_vary_reuse_the_memory_of_the_longest():
    model, batches = Offloaded(), [torch.randn(WIDTH, tokens).T for tokens in (48, 7, 320, 1, 300, 129, 320)]
    gc.disable()  # the memory must come back when backward ends, although the loss lives on
    try:
        losses = [model.loss(x) for x in batches[:1]]
        for x in batches[1:]:
            losses[-1].backward()
            losses.append(model.loss(x))
        losses[-1].backward()
    finally:
        gc.enable()
    model.assert_gradients_of(*batches)
    assert 320 * A_TOKEN <= model.arena.nbytes <= 1.05 * 320 * A_TOKEN


def test_passes_that_are_alive_together_and_retained_graphs_keep_their_own_inputs():
    model, (a, b, c) = Offloaded(), (torch.randn(tokens, WIDTH) for tokens in (16, 32, 64))
    first, second = model.loss(a), model.loss(b)
    first.backward(retain_graph=True)
    second.backward()
    third = model.loss(c)
    first.backward()
    third.backward()
    model.assert_gradients_of(a, b, a, c)
    assert model.arena.nbytes <= 1.05 * (16 + 64) * A_TOKEN


def test_more_than_the_cgroup_allows_is_refused_and_a_shorter_batch_then_trains():
    model, limit, x = Offloaded(), 100 * A_TOKEN, torch.randn(90, WIDTH)
    with mock.patch.object(
        pinned_memory, "host_memory", lambda: HostMemory(limit - model.arena.nbytes, limit, "the job's cgroup")
    ):
        with pytest.raises(HostMemoryError, match=r"Offloaded activations do not fit.*job's cgroup.*--mem"):
            model.loss(torch.randn(120, WIDTH))
        model.loss(x).backward()
    model.assert_gradients_of(x)
    assert model.arena.nbytes <= 0.95 * limit


def test_an_input_comes_back_with_its_strides_so_dropout_draws_the_same_mask():
    layer = nn.Sequential(nn.Dropout(0.5), nn.Linear(5, 5))
    x = torch.randn(5, 3, 7).permute(1, 2, 0).requires_grad_()
    gradients = []
    for keep in (Keep.ALL, Keep.ON_HOST):
        torch.manual_seed(0)
        loss = Recomputation(CPU)(keep, layer, x).square().sum()
        gradients.append(torch.autograd.grad(loss, [x, *layer.parameters()]))
    torch.testing.assert_close(*gradients)


def test_an_input_given_by_keyword_is_offloaded_too():
    model, x = Offloaded(), torch.randn(64, WIDTH, requires_grad=True)
    hidden = x
    for layer in model.layers:
        hidden = model.recomputation(Keep.ON_HOST, layer, input=hidden)
    hidden.square().sum().backward()
    model.assert_gradients_of(x)
    assert model.arena.nbytes >= 64 * A_TOKEN


@pytest.mark.parametrize("keep", [Keep.INPUT, Keep.ON_HOST])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_block_that_changes_its_input_in_place_is_refused(keep, by_keyword):
    def block(hidden):
        return hidden.mul_(2).sin()

    x = torch.randn(4, WIDTH, requires_grad=True) + 1
    args, kwargs = ((), {"hidden": x}) if by_keyword else ((x,), {})
    with pytest.raises(RuntimeError, match=r"in.?place"):
        Recomputation(CPU)(keep, block, *args, **kwargs).sum().backward()
