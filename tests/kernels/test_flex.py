"""The FlexAttention adapter, through torch's own dense form of the two operators, which runs on a CPU."""

import warnings
from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from lit_cp.context import kernels, operator
from lit_cp.kernels import flex
from lit_cp.kernels.choose import TILED, Ranking
from lit_cp.plan.mask import Mask
from lit_cp.plan.schedule import plan
from tests.context.sharded import attend, errors
from tests.oracle import Case, documents


@given(documents, st.booleans(), st.none() | st.integers(1, 50), st.integers(1, 3))
def test_the_block_lists_hold_every_visible_pair_and_call_no_block_full_that_is_not(lengths, causal, window, ranks):
    mask = Mask.of([*accumulate(lengths, initial=0)], causal).within(window)
    mine = plan(mask, mask, ranks, 0)
    for call in (*mine.before, *(call for step in mine.steps for call in step.calls)):
        with mock.patch.object(flex, "BLOCK", 8):
            blocks = flex.blocks_of.__wrapped__(call, torch.device("cpu"))
        q, k = (torch.arange(8 * size) for size in blocks.lists["kv_indices"].shape[2:])
        seen = flex.sees(0, 0, q[:, None], k, *blocks.keys)
        assert seen.sum() == sum(map(pairs, call.packed_segments()))
        by_block = seen.unflatten(0, (-1, 8)).unflatten(2, (-1, 8))
        partial, full = (listed(blocks, f"{prefix}kv") for prefix in ("", "full_"))
        assert torch.equal(full, by_block.all(3).all(1)) and not (partial & full).any()
        assert (partial | full)[by_block.any(3).any(1)].all()
        assert torch.equal(listed(blocks, "q"), partial.T) and torch.equal(listed(blocks, "full_q"), full.T)


def pairs(segment):
    return sum(segment.band.nearest <= q - k <= segment.band.farthest for q in segment.q for k in segment.k)


def listed(blocks, side):
    counts, indices = (blocks.lists[f"{side}_{name}"][0, 0] for name in ("num_blocks", "indices"))
    return torch.zeros_like(indices, dtype=torch.bool).scatter(
        1, indices.long(), torch.arange(indices.shape[1]) < counts[:, None]
    )


@pytest.mark.slow
def test_it_passes_its_trial_is_exact_and_compiles_for_any_length():
    counter, graphs = CompileCounterWithBackend("aot_eager"), []
    with (
        warnings.catch_warnings(),
        mock.patch.multiple(flex, BACKEND=counter, LARGEST=512),
        mock.patch.object(kernels, "candidates", return_value=[flex.FlexKernel(), TILED]),
    ):
        warnings.filterwarnings("error", "lit_cp")
        for lengths in ([700], [90, 1, 400], [1100, 3]):
            case = Case(lengths, sinks=True, value_dim=12, options={"softcap": 2.0, "window": 600})
            assert errors(attend(case, 1, torch.float32), case.expected()).max() < 1e-5
            graphs.append(counter.frame_count)
    assert 0 < graphs[0] == graphs[-1]


def test_a_compiler_error_after_the_trial_leaves_the_tiled_kernel_with_one_warning():
    case = Case([40, 9], options={"softcap": 2.0})
    with (
        mock.patch.object(flex, "_compiled", side_effect=AssertionError("in Inductor")),
        mock.patch.object(operator, "kernels_for", return_value=Ranking.fixed([flex.FlexKernel()])),
        pytest.warns(UserWarning, match="AssertionError: in Inductor") as said,
    ):
        assert errors(attend(case, 1, torch.float32), case.expected()).max() < 1e-5
    assert len(said) == 1
