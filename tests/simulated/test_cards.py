"""What the simulator counts is what a program did, and its stand-ins compute and refuse what the real ones do.

Every `check_` function runs on two simulated cards, all in one launch.
"""

import math
import os
import traceback

import pytest
import torch
import torch.distributed as dist

import simulator
from tests.oracle import dense, visible_pairs
from tests.simulated.cards import on_cards

pytestmark = pytest.mark.slow

aten = torch.ops.aten
CAPACITY = 2_000_000_000


def check_the_cards_have_the_given_size():
    card = torch.cuda.get_device_properties()
    assert (torch.cuda.device_count(), card.multi_processor_count, card.total_memory) == (2, 5, CAPACITY)
    with simulator.without_values():
        most = torch.empty(torch.cuda.mem_get_info()[0] - 100, dtype=torch.uint8, device="cuda")
        for too_much in (lambda: most.new_empty(101), lambda: most.new_empty(1).untyped_storage().resize_(101)):
            with pytest.raises(torch.OutOfMemoryError):
                too_much()
        most.new_empty(100)


def check_two_cards_do_not_mix():
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def check_syncs_are_counted_where_cuda_has_them():
    x, pinned = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    waiting = [x[0].item, x.cpu, x.nonzero, x.tolist, pinned.cuda, lambda: x[x > 0], torch.cuda.synchronize]
    queued = [x.sum, lambda: x * torch.tensor(2.0), lambda: x.copy_(pinned, True), lambda: pinned.copy_(x, True)]
    for calls, expected in ((waiting, 1), (queued, 0)):
        for call in calls:
            with simulator.measure() as found:
                call()
            assert found.syncs.total() == expected, call


def check_nested_measurements_each_have_their_own_peak_and_launches():
    with simulator.measure() as outer:
        torch.zeros(1000, device="cuda")
        with simulator.measure() as inner:
            x = torch.zeros(10, device="cuda")
            x.view(2, 5).T.add_(1)
    assert [found.peak_device_bytes - found.start_device_bytes for found in (outer, inner)] == [4000, 40]
    assert (outer.launches, inner.launches) == (3, 2)


def check_pinned_memory_is_rounded_and_kept_unless_it_is_registered():
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    with simulator.measure() as allocated:
        for size in (3000, 2500, 5000):  # the second fits into the block that the first has left
            torch.empty(size, dtype=torch.uint8, pin_memory=True)
    assert (allocated.peak_pinned_bytes, allocated.held_pinned_bytes) == (5000, 4096 + 8192)

    arena, runtime = torch.zeros(750), torch.cuda.cudart()
    with simulator.measure() as registered:
        torch.cuda.check_error(runtime.cudaHostRegister(arena.data_ptr(), arena.nbytes, 0))
        assert runtime.cudaHostRegister(arena[1:].data_ptr(), 4, 0) != runtime.cudaError.success
        arena[5:9].copy_(torch.ones(4, device="cuda"), non_blocking=True)
        assert arena.is_pinned() and arena[5:9].isnan().all()  # it has not arrived
        torch.cuda.current_stream().synchronize()
        assert arena.sum() == 4
        torch.cuda.check_error(runtime.cudaHostUnregister(arena.data_ptr()))
    assert (registered.peak_pinned_bytes, registered.held_pinned_bytes) == (3000, 3000 + 4096 + 8192)
    assert not arena.is_pinned()
    with pytest.raises(torch.cuda.CudaError, match="not registered"):
        torch.cuda.check_error(runtime.cudaHostUnregister(arena.data_ptr()))


def check_host_collectives_count_once_they_are_waited_for():
    group = dist.new_group(backend="gloo")
    with simulator.measure() as started:
        dist.all_gather_object([None, None], "two calls", group=group)
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        dist.all_reduce(torch.ones(1, device="cuda"))
    with simulator.measure() as finished:
        work.wait()
    assert (started.host_collectives.total(), finished.host_collectives.total()) == (2, 1)
    assert (started.nccl_operations.total(), started.syncs.total()) == (1, 0)


def check_nccl_computes_each_collective():
    rank, by_rank = dist.get_rank(), torch.arange(8.0).view(2, 4)
    mine = by_rank[rank].cuda()
    dist.all_reduce(mean := mine.clone(), dist.ReduceOp.AVG)
    dist.reduce_scatter(part := mine.new_empty(2), list(mine.chunk(2)))
    dist.all_gather(list(whole := mine.new_empty(2, 4)), mine)
    dist.all_to_all_single(swapped := torch.empty_like(mine), mine)
    dist.all_to_all(list((listed := torch.empty_like(mine)).chunk(2)), list(mine.chunk(2)))
    dist.reduce(largest := mine.clone(), 0, dist.ReduceOp.MAX)
    assert torch.equal(mean.cpu(), by_rank.mean(0)) and torch.equal(part.cpu(), by_rank.sum(0).chunk(2)[rank])
    assert torch.equal(whole.cpu(), by_rank) and torch.equal(largest.cpu(), by_rank[1])
    assert swapped.tolist() == listed.tolist() == by_rank.chunk(2, 1)[rank].flatten().tolist()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(mine[::2])


def check_an_optimizer_inside_another_makes_one_step():
    class Outer(torch.optim.SGD):
        def step(self):
            inner.step()

    weight = torch.ones(1, device="cuda", requires_grad=True)
    inner, outer = torch.optim.SGD([weight]), Outer([weight])
    with simulator.measure_steps() as steps:
        outer.step()
        inner.step()
    assert len(steps) == 2


def inputs(tokens=40, dtype=torch.bfloat16):
    """q, k, v and dout, with four query heads and two KV heads."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, heads, 16, generator=generator).to("cuda", dtype) for heads in (4, 2, 2, 4)]


def flash(q, k, v, dout, bounds, left=None, dropout_p=0.0, change_lse=lambda lse: lse):
    cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device="cuda")
    shared = cu_seqlens, cu_seqlens, len(q), len(q), dropout_p, True
    out, lse, *state, _ = aten._flash_attention_forward(q, k, v, *shared, False, window_size_left=left)
    with simulator.measure() as backward:
        saved = dout, q, k, v, out, change_lse(lse)
        gradients = aten._flash_attention_backward(*saved, *shared, *state, window_size_left=left)
    return [out, *gradients], backward


def cudnn(*tensors):
    q, k, v, dout = (x.transpose(0, 1)[None] for x in tensors)
    out, lse, _, _, max_q, max_k, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0, True
    )
    with simulator.measure() as backward:
        gradients = aten._scaled_dot_product_cudnn_attention_backward(
            dout, q, k, v, out, lse, seed, offset, None, None, None, max_q, max_k, 0.0, True
        )
    return [x[0].transpose(0, 1) for x in (out, *gradients)], backward


def check_attention_equals_dense_attention_and_counts_its_pairs_and_workspace():
    tensors = inputs()
    by_query_head = 2 * 40 * 4 * 16 * 2  # dK and dV in bf16
    for name, (results, backward), visible, workspace in (
        (
            "flash",
            flash(*tensors, [0, 9, 40], 4),
            visible_pairs([0, 9, 40], True, 5),
            (40 + 2 * 128) * 4 * (32 + 1) * 4,
        ),
        ("cudnn", cudnn(*tensors), visible_pairs([0, 40], True), 40 * 4 * (16 + 1) * 4),
    ):
        *qkv, dout = (x.cpu().double()[None].requires_grad_() for x in tensors)
        out = dense(*qkv, visible)[0]
        for found, expected in zip(results, (out, *torch.autograd.grad(out, qkv, dout)), strict=True):
            assert (found.cpu() - expected[0]).norm() < 0.01 * expected.norm(), name
        assert backward.attention_pairs == {f"{name} backward": 4 * visible.sum()}
        gradients = sum(x.nbytes for x in results[1:])
        assert backward.peak_device_bytes - backward.start_device_bytes == gradients + workspace + by_query_head


def check_flash_drops_the_same_weights_in_both_passes():
    q, k, v, dout = inputs()
    (out, _, _, dv), _ = flash(q, k, v, dout, [0, 40], dropout_p=0.5)
    assert not torch.allclose(out, flash(q, k, v, dout, [0, 40])[0][0], atol=0.1)
    # The output is linear in v.
    assert math.isclose((out.float() * dout).sum(), (dv.float() * v).sum(), abs_tol=0.5)


def check_attention_refuses_what_the_real_kernels_cannot_take():
    q, k, v, dout = inputs()
    for said, call in {
        "only fp16 and bf16": lambda: flash(*inputs(dtype=torch.float32), [0, 40]),
        "multiple of 8": lambda: flash(*(x[..., :12] for x in inputs()), [0, 40]),
        "aligned to 16 bytes": lambda: flash(*(x[..., 4:12] for x in inputs()), [0, 40]),
        "must divide the query heads": lambda: flash(q[:, :3], k, v, dout, [0, 40]),
        "run from 0 to 40": lambda: flash(q, k, v, dout, [0, 39]),
        "raw pointer": lambda: flash(q, k, v, dout, [0, 40], change_lse=lambda lse: lse.T.contiguous().T),
        "same device": lambda: flash(q, k.cpu(), v, dout, [0, 40]),
        "top left": lambda: cudnn(q, k[:8], v[:8], dout),
        "strides of out": lambda: cudnn(q, k, v, dout.transpose(0, 1).contiguous().transpose(0, 1)),
    }.items():
        with pytest.raises(RuntimeError, match=said):
            call()


def check_without_values_the_books_are_the_same_and_only_integers_are_computed():
    tensors, x = inputs(), torch.ones(300, 300, device="cuda")

    def work():
        with simulator.measure() as found:
            rows = torch.arange(3).cuda().add_(1)
            torch.cat([x, x]).index_select(0, rows).sum().item()
            flash(*tensors, [0, 9, 40])
            x.add_(1).copy_(x * 3)
        assert rows.tolist() == [1, 2, 3]
        return found.launches, found.syncs, found.attention_pairs, found.peak_device_bytes

    with simulator.without_values():
        books = work()
    assert x.eq(1).all()
    assert work() == books and x.eq(6).all()
    assert torch.empty(4, device="cuda").isnan().all()


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks():
    """The traceback of each check that fails."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    failures = {}
    for name in CHECKS:
        try:
            globals()[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures_by_rank():
    return on_cards(2, run_checks, options=["--memory", CAPACITY / 1e9, "--sms", 5])


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_cards(failures_by_rank, name):
    for failures in failures_by_rank:
        assert name not in failures, failures[name]
