"""Each kernel is checked and timed at first use, and the ranks end up with the same choice."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lit_cp
from lit_cp.context import kernels
from lit_cp.kernels.base import Kind
from lit_cp.kernels.choose import TILED
from lit_cp.kernels.cpu import CpuKernel
from lit_cp.kernels.tiled import TiledKernel
from lit_cp.plan.segments import Window
from tests import ranks
from tests.context.sharded import assert_exact, attend
from tests.oracle import Case

PLAIN = Kind(torch.device("cpu"), torch.bfloat16, 16, 16)


class Faulty(TiledKernel):
    def __init__(self, fault, name="faulty"):
        self.fault, self.name = fault, name

    def forward(self, call, softmax, *qkv):
        if self.fault == "raises":
            raise RuntimeError("no kernel image is available")
        out, lse = super().forward(*self._changed(call, softmax), *qkv)
        return out, lse / 0.693 if self.fault == "lse in base 2" else lse

    def backward(self, call, softmax, dout, q, k, v, out, lse):
        if self.fault == "its own lse":
            out, lse = self.forward(call, softmax, q, k, v)
        softmax = replace(softmax, seed=1) if self.fault == "other dropout" else softmax
        dq, dk, dv = super().backward(*self._changed(call, softmax), dout, q, k, v, out, lse)
        return dq, dk * torch.nan if self.fault == "NaN" else dk, dv

    def _changed(self, call, softmax):
        if self.fault == "wider window" and call.window.left:
            call = replace(call, window=Window(call.window.left + 1, 0))
        return call, replace(softmax, softcap=None) if self.fault == "no softcap" else softmax


FAULTS = ["raises", "lse in base 2", "its own lse", "other dropout", "NaN", "wider window", "no softcap"]


def ranking_of(able, kind):
    kernels._warn_once.reset()
    with (
        mock.patch.object(kernels, "candidates", return_value=able),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        group = lit_cp.ContextParallelGroup()
        ranking = kernels.kernels_for(group, kind)
        assert kernels.kernels_for(group, kind) is ranking
    return ranking, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_fails_or_differs_is_dropped_with_one_warning(fault):
    sound = Faulty(None, "sound")
    ranking, said = ranking_of([Faulty(fault), sound, TILED], PLAIN._replace(softcap=True, dropout=True))
    assert ranking.long == ranking.short == [sound, TILED]
    assert len(said) == 1 and "does not use the faulty attention kernel" in said[0]


def ranked_with_other_cards():
    """Rank 1's first kernel is broken, and its last is slow on long documents."""
    odd, able = dist.get_rank() == 1, [Faulty(None, name) for name in "abc"]
    able[0].fault = "NaN" if odd else None
    times = iter([2.0, 2.0, 3.0, 1.0] if odd else [0.1, 0.1, 2.0, 2.0, 1.0, 1.0])
    with mock.patch.object(kernels, "_seconds", lambda *args: next(times)):
        ranking, _ = ranking_of([*able, TILED], PLAIN)
    return [[kernel.name for kernel in order] for order in ranking]


def test_the_slowest_rank_decides_for_each_workload_and_a_fault_on_one_counts_for_all():
    assert ranks.run(2, ranked_with_other_cards) == [[["b", "c", "tiled"], ["c", "b", "tiled"]]] * 2


def test_a_trial_leaves_the_random_stream_alone_and_a_lone_kernel_is_not_timed():
    before, fused = torch.get_rng_state(), CpuKernel()
    with mock.patch.object(kernels, "_seconds", side_effect=AssertionError):
        assert ranking_of([fused, TILED], PLAIN) == (([fused, TILED], [fused, TILED]), [])
    assert torch.equal(torch.get_rng_state(), before)


def test_the_tiled_kernel_warns_once_of_what_would_be_faster():
    kernels._warn_once.reset()
    case = Case([5], options={"softcap": 1.0})
    with pytest.warns(UserWarning, match="is faster") as caught:
        for _ in range(2):
            assert_exact(attend(case, 1), case.expected())
    assert len(caught) == 1
