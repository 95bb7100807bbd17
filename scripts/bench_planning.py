"""How long a layout and one rank's plan take, and how even the ranks' work is, for long-tailed document lengths."""

import gc
import random
import time
from itertools import accumulate

from common import print_table

from lit_cp.context.group import ContextParallelGroup
from lit_cp.plan.partition import partition
from lit_cp.plan.schedule import plan


def long_tailed(seed: int, tokens: int, documents: int) -> tuple[int, ...]:
    rng = random.Random(seed)
    weights = list(accumulate((rng.lognormvariate(0, 1 + seed % 5 / 2) for _ in range(documents)), initial=0))
    return tuple(round(weight / weights[-1] * (tokens - documents)) + index for index, weight in enumerate(weights))


def row(tokens: int, ranks: int, documents: int) -> tuple[object, ...]:
    group = ContextParallelGroup()
    group.size, group.rank = ranks, ranks // 2  # planning sends nothing, so the other ranks need not exist
    times, token_excess, cost_excess = [], [], []
    for bounds in (long_tailed(seed, tokens, documents) for seed in range(20)):
        start = time.perf_counter()
        mask = group.layout(tokens, cu_seqlens=bounds).mask
        plan(mask, mask, ranks, group.rank)
        times.append(time.perf_counter() - start)
        spans = partition(mask, ranks)
        costs = [sum(map(mask.pairs, held)) for held in spans]
        token_excess.append(max(sum(map(len, held)) for held in spans) * ranks / tokens - 1)
        cost_excess.append(max(costs) * ranks / sum(costs) - 1)
    timing = f"{sorted(times)[10] * 1e3:.0f} / {max(times) * 1e3:.0f}"
    return f"{tokens:,}", ranks, f"{documents:,}", timing, f"{max(token_excess):.1%}", f"{max(cost_excess):.1%}"


if __name__ == "__main__":
    gc.freeze()  # or a collection that falls in a plan would also walk everything that importing torch made
    jobs = [(2**20, 8, 2000), (2**20, 64, 2000), (2**20, 256, 2000), (10 * 2**20, 64, 20000), (10 * 2**20, 640, 20000)]
    header = [
        "Tokens",
        "Ranks",
        "Documents",
        "ms, median / worst",
        "Most tokens over the mean",
        "Most cost over the mean",
    ]
    print_table(header, (row(*job) for job in jobs))
