"""Shard attention heads over Ulysses ranks, and cut each rank's heads into pipeline stages.

The numbers of heads need not divide by the ranks. Query heads are split as evenly as they can be, and a KV head is
replicated on every rank that has one of its query heads. A stage is the heads whose all-to-all travels together, while
the stage before it computes. Every rank computes all ranks' stages, so no message has to describe itself.
"""

from functools import lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

from lit_cp.plan.partition import even_sizes

STAGES = 4  # at most; the first stage's arrival and the last one's return are all that is not hidden


class Heads(NamedTuple):
    """Query heads, and the KV heads that they attend with."""

    q: range
    kv: range


class Stage(NamedTuple):
    """Heads that one kernel call can take: each KV head serves the same number of the query heads."""

    q: range = range(0)
    kv: range = range(0)
    arriving: range = range(0)  # KV heads that no earlier stage brought
    finished: range = range(0)  # KV heads that no later stage adds a gradient to


def shares(heads: int, kv_heads: int, ranks: int) -> list[Heads]:
    """Return each Ulysses rank's query and KV heads.

    Query heads are split as evenly as they can be. A KV head whose group is divided goes to every rank that needs it.
    """
    return [_with_kv(q, heads // kv_heads) for q in split(range(heads), ranks)]


def stage_count(heads: int, tokens: int, mean_keys: float, wave_rows: int) -> int:
    """Into how many stages a rank's `heads` can be cut while each kernel launch still fills the device.

    More stages hide more of the exchange, but a long document is a launch of its own in each of them.

    Args:
        heads: one rank's query heads.
        tokens: those that the Ulysses group pools.
        mean_keys: how many of them a query sees, which is half a typical document.
        wave_rows: the rows, summed over heads, that the device computes at once.
    """
    # A causal document needs two waves. The typical one gets four, so that one of half its length still has them.
    by_documents = int(heads * mean_keys) // (2 * wave_rows)
    # Very many tokens fill the device whatever their documents, and there stages keep the buffers small.
    by_tokens = heads * tokens // (64 * wave_rows)
    return min(max(by_documents, by_tokens, 1), STAGES)


@lru_cache(maxsize=64)
def stages(heads: int, kv_heads: int, ranks: int, count: int, whole_groups: bool) -> tuple[tuple[Stage, ...], ...]:
    """Cut each rank's heads into about `count` stages, as `[stage][rank]`. A partial KV group is staged alone.

    With `whole_groups` no KV head is used in two stages, where a ring would fetch it twice.
    """
    group = heads // kv_heads
    per_rank = [_stages(share, group, count, whole_groups) for share in shares(heads, kv_heads, ranks)]
    return tuple(zip_longest(*per_rank, fillvalue=Stage()))


def _stages(share: Heads, group: int, count: int, whole_groups: bool) -> list[Stage]:
    """Cut one rank's heads: a partial KV group at either end, and the whole groups between them."""
    q = share.q
    inner_start = min(-(-q.start // group) * group, q.stop)
    inner_stop = max(q.stop // group * group, inner_start)
    pieces: list[range] = []
    for run in filter(None, (range(q.start, inner_start), range(inner_start, inner_stop), range(inner_stop, q.stop))):
        parts = max(1, count * len(run) // len(q))
        groups = _with_kv(run, group).kv
        for kv in filter(None, split(groups, parts)):
            piece = range(max(run.start, kv.start * group), min(run.stop, kv.stop * group))
            pieces += filter(None, split(piece, 1 if whole_groups else max(1, parts // len(groups))))

    kvs = [range(0), *(_with_kv(piece, group).kv for piece in pieces), range(0)]
    return [
        Stage(piece, kv, arriving=kv[:0] if kv == earlier else kv, finished=kv[:0] if kv == later else kv)
        for piece, earlier, kv, later in zip(pieces, kvs, kvs[1:], kvs[2:])
    ]


def split(run: range, parts: int) -> list[range]:
    """Cut a range as `torch.tensor_split` cuts a tensor."""
    return [range(a, b) for a, b in pairwise(accumulate(even_sizes(len(run), parts), initial=run.start))]


def _with_kv(q: range, group: int) -> Heads:
    return Heads(q, range(q.start // group, (q.stop - 1) // group + 1) if q else range(0))
