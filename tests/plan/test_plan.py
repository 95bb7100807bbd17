import random
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_cp.plan.degrees import choose_ulysses, fit_degrees
from lit_cp.plan.heads import shares, stages
from lit_cp.plan.mask import ANTICAUSAL, CAUSAL
from lit_cp.plan.partition import partition
from lit_cp.plan.schedule import plan
from tests.oracle import documents, visible_pairs


def long_tailed(seed, tokens, spread):
    rng, bounds = random.Random(seed), [0]
    while bounds[-1] < tokens:
        bounds.append(min(tokens, bounds[-1] + 1 + int(rng.lognormvariate(6.5, spread))))
    return tuple(bounds)


@settings(max_examples=150)
@given(documents, st.booleans(), st.none() | st.integers(1, 50), st.integers(1, 9))
def test_plans_cover_each_visible_pair_once_and_fetch_only_rows_that_are_used(lengths, causal, window, ranks):
    bounds = tuple(accumulate(lengths, initial=0))
    owned = [[t for span in spans for t in range(span.start, span.stop)] for spans in partition(bounds, causal, ranks)]
    assert sorted(t for tokens in owned for t in tokens) == list(range(bounds[-1]))
    plans = [plan(bounds, causal, window, ranks, rank) for rank in range(ranks)]
    counts = torch.zeros(bounds[-1], bounds[-1], dtype=torch.int64)

    def count(calls, queries, keys):
        used = set()
        for call in calls:
            assert len({row for run in call.q.runs for row in run}) == len(call.q)
            left, right = call.window
            for q, k in zip(call.q.runs, call.k.runs, strict=True):
                assert call.window not in (CAUSAL, ANTICAUSAL) or len(q) == len(k)
                offset = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
                seen = (offset >= -(1e9 if left is None else left)) & (offset <= (1e9 if right is None else right))
                assert seen.numel() and seen.any(0).all() and seen.any(1).all()
                counts[torch.tensor(queries)[q][:, None], torch.tensor(keys)[k]] += seen
                used |= set(k)
        return used

    for rank, mine in enumerate(plans):
        count(mine.before + mine.after, owned[rank], owned[rank])
        assert [step.distance for step in mine.steps] == [step.distance for step in plans[0].steps]
        for index, step in enumerate(mine.steps):
            source = (rank - step.distance) % ranks
            fetched = [owned[source][row] for run in plans[source].steps[index].send.runs for row in run]
            assert count(step.calls, owned[rank], fetched) == set(range(step.fetch)) and step.fetch == len(fetched)
    assert torch.equal(counts, visible_pairs(bounds, causal, window).long())


@pytest.mark.parametrize("ranks", [8, 24, 64, 256])
@pytest.mark.parametrize("causal", [True, False])
def test_long_tailed_documents_are_balanced_within_five_percent(ranks, causal):
    for seed, spread in enumerate([0.5, 1.0, 1.5, 2.0, 2.5, 3.0]):
        spans = partition(long_tailed(seed, 2048 * ranks, spread), causal, ranks)
        tokens = [sum(s.stop - s.start for s in held) for held in spans]
        pairs = [
            sum(
                sum(range(s.start - s.first + 1, s.stop - s.first + 1)) if causal else s.tokens * (s.last - s.first)
                for s in held
            )
            for held in spans
        ]
        assert max(tokens) <= 1.05 * sum(tokens) / ranks and max(pairs) <= 1.05 * sum(pairs) / ranks


def test_one_causal_document_is_a_zigzag():
    assert [[span[:2] for span in held] for held in partition((0, 800), True, 2)] == [
        [(0, 200), (600, 800)],
        [(200, 600)],
    ]


@pytest.mark.parametrize("window", [None, 700])
def test_calls_a_step_do_not_grow_with_the_number_of_documents(window):
    for tokens in (2**16, 2**21):
        mine = plan(long_tailed(0, tokens, 2.0), True, window, 8, 3)
        assert max(map(len, (mine.before, mine.after, *(step.calls for step in mine.steps)))) <= 6


@given(st.integers(1, 9), st.integers(1, 8), st.integers(1, 10), st.booleans())
def test_heads_are_even_and_each_kv_head_travels_to_a_rank_once(kv_heads, group, ranks, whole_groups):
    by_rank = shares(kv_heads * group, kv_heads, ranks)
    assert [head for share in by_rank for head in share.q] == list(range(kv_heads * group))
    assert max(len(share.q) for share in by_rank) == -(-kv_heads * group // ranks)
    for share, mine in zip(by_rank, zip(*stages(kv_heads * group, kv_heads, ranks, whole_groups)), strict=True):
        assert [head for stage in mine for head in stage.q] == list(share.q)
        assert [h for s in mine for h in s.arriving] == [h for s in mine for h in s.finished] == list(share.kv)
        for stage in filter(lambda stage: stage.q, mine):
            assert [head // group for head in stage.q] == sorted(list(stage.kv) * (len(stage.q) // len(stage.kv)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "context", "per_node", "expected"),
    [(32, 8, 8, 8, 8), (32, 8, 32, 8, 8), (32, 8, 16, 4, 4), (8, 2, 2, 2, 1), (9, 3, 8, 8, 1), (28, 4, 8, 8, 4)],
)
def test_auto_ulysses_stays_in_a_node_and_idles_no_rank(heads, kv_heads, context, per_node, expected):
    assert choose_ulysses(heads, kv_heads, context, per_node) == expected


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 1, 1), r"\[1, 2, 3, 6\]"),
        ((1, 4, 1), r"\[1, 2, 3, 6\]"),
        ((3, 2, 2), r"\[1, 3\]"),
        ((3, 1, 1, 3), "size=2"),
    ],
)
def test_degrees_that_do_not_fit_are_refused_naming_those_that_do(sizes, message):
    with pytest.raises(ValueError, match=message):
        fit_degrees(6, *sizes)
