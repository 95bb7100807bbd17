import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import lit_cp
from tests import ranks


def check_all_to_all(shape, scatter_dim, gather_dim, sizes):
    rank, size = dist.get_rank(), dist.get_world_size()
    shape[gather_dim] = sum(sizes)
    whole, gradient = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    for start in (lit_cp.all_to_all, lambda *args, **kwargs: lit_cp.all_to_all_async(*args, **kwargs).wait()):
        x = whole.split(sizes, gather_dim)[rank].requires_grad_()
        y = start(x, scatter_dim, gather_dim - len(shape), gather_sizes=sizes)
        assert torch.equal(y, whole.tensor_split(size, scatter_dim)[rank])
        y.backward(gradient.tensor_split(size, scatter_dim)[rank])
        assert torch.equal(x.grad, gradient.split(sizes, gather_dim)[rank])


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 7), min_size=4, max_size=4),
    st.permutations(range(4)),
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
)
def test_all_to_all_moves_any_two_dimensions_of_uneven_sizes(shape, dims, sizes):
    ranks.run(len(sizes), check_all_to_all, shape, dims[0], dims[1], sizes)


def check_refusals():
    with pytest.raises(ValueError, match="gather_sizes must list it"):
        lit_cp.all_to_all(torch.zeros(4, 2 + dist.get_rank()), 0, 1)
    with pytest.raises(ValueError, match="two different dimensions"):
        lit_cp.all_to_all(torch.zeros(4, 2), 1, -1)
    with pytest.raises(ValueError, match="each of the 2 rank"):
        lit_cp.all_to_all(torch.zeros(4, 2), 0, 1, gather_sizes=[2])


def test_all_to_all_refuses_sizes_that_do_not_fit():
    ranks.run(2, check_refusals)


def check_start_does_not_wait():
    side = dist.new_group()
    if dist.get_rank() == 1:
        dist.barrier(side)  # passed only once rank 0 has started both exchanges
    first, second = (lit_cp.all_to_all_async(torch.full((2, 1), value), 0, 1) for value in (1, 2))
    if dist.get_rank() == 0:
        dist.barrier(side)
    assert second.wait().tolist() == [[2, 2]] and first.wait().tolist() == [[1, 1]] and first.wait() is first.wait()


def test_async_all_to_all_returns_before_the_peer_arrives():
    ranks.run(2, check_start_does_not_wait)
