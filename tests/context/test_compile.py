from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import lit_cp
from tests import ranks
from tests.context.sharded import assert_exact, attend, messages
from tests.oracle import Case


def plain(q, k, v, layout, **options):
    return lit_cp.attention(q * 1, k, v, layout, **options)


def checkpointed(*args, **options):
    return checkpoint(plain, *args, use_reentrant=False, **options)


def kept(*args, **options):
    return checkpoint(plain, *args, use_reentrant=False, context_fn=lit_cp.keep_attention, **options)


def check_compiled(block, ulysses_size, backend):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled, group = (
        torch.compile(block, fullgraph=True, backend=counter),
        lit_cp.ContextParallelGroup(None, ulysses_size),
    )
    graphs = []
    with mock.patch.object(lit_cp, "ContextParallelGroup", return_value=group):
        for documents in ([64], [30, 34], [5, 20, 45], [9, 9, 9, 37], [50, 14], [7] * 11):
            case = Case(documents, heads=6, kv_heads=3, sinks=True, options={"window": 20})
            assert_exact(attend(case, ulysses_size, attention=compiled), case.expected())
            graphs.append(counter.frame_count)
    assert graphs[2] == graphs[-1] <= 3  # sizes turn dynamic once, and nothing compiles after that


@pytest.mark.slow
@pytest.mark.parametrize("ulysses_size", [1, 2])
@pytest.mark.parametrize("block", [plain, checkpointed, kept])
def test_a_block_compiles_whole_and_new_documents_do_not_recompile_it(block, ulysses_size):
    ranks.run(2, check_compiled, block, ulysses_size, "aot_eager")


@pytest.mark.slow
def test_a_block_compiles_with_inductor():
    ranks.run(2, check_compiled, checkpointed, 2, "inductor")


def exchanges(block, ulysses_size):
    with messages() as sent:
        assert_exact(attend(Case([64]), ulysses_size, attention=block), Case([64]).expected())
    return len(sent)


@pytest.mark.parametrize("ulysses_size", [1, 2])
def test_keeping_attention_makes_recomputation_send_nothing(ulysses_size):
    none, selective, full = (ranks.run(2, exchanges, block, ulysses_size)[0] for block in (plain, kept, checkpointed))
    assert 0 < none == selective < full
