"""cuDNN's tiles hold each pair once, come in few shapes, and fill an H100."""

import random
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_cp.kernels.cudnn_tiles import Tiling, padded_shape
from lit_cp.plan.mask import Mask
from lit_cp.plan.schedule import Call, plan
from lit_cp.plan.segments import CAUSAL, FULL, Segment, Window

H100 = 132 * 128


def counted(calls, size):
    """How often the calls hold each pair."""
    counts = torch.zeros(size, size, dtype=torch.int64)
    for q, k, window in (segment for call in calls for segment in call.segments()):
        block = torch.ones(len(q), len(k), dtype=torch.int64)
        counts[q.start : q.stop, k.start : k.stop] += block.tril() if window == CAUSAL else block
    return counts


@settings(max_examples=200)
@given(st.integers(1, 300), st.integers(1, 300), st.booleans(), st.integers(1, 40), st.sampled_from([3, 8, 33, 70]))
def test_tiles_and_the_rest_hold_each_pair_once(queries, keys, causal, heads, wave_rows):
    segment = Segment(range(5, 5 + queries), range(2, 2 + (queries if causal else keys)), CAUSAL if causal else FULL)
    tiles, rest = Tiling(heads, wave_rows).divide(Call.of(segment))
    assert torch.equal(counted([*tiles, *rest], 305), counted([Call.of(segment)], 305))
    for tile in tiles:
        padded_queries, padded_keys = padded_shape(tile)
        assert len(tile.q) <= padded_queries <= 8 * wave_rows
        assert padded_keys == (padded_queries if tile.window == CAUSAL else len(tile.k))  # no query sees padding


@pytest.mark.parametrize("tokens", [5_500_000, 2**22 + 1, 2**22 + 20_000])
def test_no_launch_grows_with_a_very_long_document(tokens):
    tiles, rest = Tiling(1, H100).divide(Call.of(Segment(range(tokens), range(tokens), CAUSAL)))
    assert max(max(len(call.q), len(call.k)) for call in (*tiles, *rest)) <= 2**18


def test_a_window_is_left_whole():
    call = Call.of(Segment(range(100_000), range(100_000), Window(4095, 0)))
    assert Tiling(32, H100).divide(call) == ((), [call])


def tiles_of_documents(heads, ranks, longest):
    """For single documents of many lengths: the share of each one's pairs that is in tiles, and all the shapes."""
    shares, shapes, rng = [], {CAUSAL: set(), FULL: set()}, random.Random(0)
    for tokens in (rng.randint(2**16, longest) for _ in range(60)):
        mask, tiled = Mask.of((0, tokens)), 0
        for mine in (plan(mask, mask, ranks, rank, 65536) for rank in range(ranks)):
            for call in (*mine.before, *mine.after, *(call for step in mine.steps for call in step.calls)):
                for tile in Tiling(heads, H100).divide(call).taken:
                    shapes[tile.window].add(padded_shape(tile))
                    tiled += next(tile.segments()).pairs
        shares.append(tiled / mask.pairs_before(tokens))
    return shares, shapes


def test_a_ring_of_eight_gives_cudnn_nine_tenths_of_any_long_document():
    assert min(tiles_of_documents(32, 8, 2**18)[0]) >= 0.9


@pytest.mark.parametrize(("heads", "ranks"), [(1, 1), (4, 4)])
def test_long_documents_come_in_a_bounded_set_of_shapes(heads, ranks):
    shares, shapes = tiles_of_documents(heads, ranks, 2**20)
    assert sum(shares) >= 0.95 * len(shares)
    assert all(queries % 128 == 0 for queries, _ in shapes[CAUSAL]) and len(shapes[CAUSAL]) <= 161
    assert len({queries for queries, _ in shapes[FULL]}) <= 8 and len({keys for _, keys in shapes[FULL]}) <= 113


@pytest.mark.parametrize("workload", ["one document of 130,000", "books of 20 to 60K", "web pages"])
def test_the_128k_config_fills_the_card_in_few_launches(monkeypatch, workload):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    bench = import_module("bench_occupancy")
    for seed in range(5):
        found = bench.figures(bench.WORKLOADS[workload](random.Random(seed)), ulysses_size=8)
        assert found.launches <= 32 and found.full >= 0.9
        assert found.on_cudnn >= 0.9 or workload == "web pages"
