"""Make any single-device attention function sequence-parallel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_cp.context.attention import checked_inputs
from lit_cp.context.layout import Layout
from lit_cp.distributed.collectives import Route
from lit_cp.plan.heads import Heads, shares


def ulysses(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn `fn(q, k, v, **kwargs)` into `(q, k, v, layout, **kwargs)` over sharded tokens.

    `fn` is given every token, in order, and some of the heads, as `[batch, tokens, heads, head_dim]`. It does its own
    masking, and returns q's shape with v's head size. Heads are sharded over the whole group, whatever its
    `ulysses_size`; a rank that is left with none does not call `fn`.
    """

    def sequence_parallel(q: Tensor, k: Tensor, v: Tensor, layout: Layout, **kwargs: Any) -> Tensor:
        q, k, v = checked_inputs(q, k, v, layout)
        group = layout.group
        if group.size == 1:
            return fn(q, k, v, **kwargs)
        shapes = [(x.shape[0], *x.shape[2:]) for x in (q, k, v)]
        group.agree(layout.facts("ulysses(fn)") | {"the shapes, without tokens": shapes, "the dtype": q.dtype})
        by_rank = shares(q.shape[2], k.shape[2], group.size)
        mine, batch = by_rank[group.rank], q.shape[0]

        def route(sends: list[list[Tensor]], shapes: list[list[tuple[int, ...]]]) -> list[list[Tensor]]:
            return Route(group.process_group, sends, shapes, group.fp8).wait()

        def heads_of(share: Heads) -> list[tuple[Tensor, range]]:
            return [(q, share.q), (k, share.kv), (v, share.kv)]

        arrived = route(
            [[x[:, :, heads.start : heads.stop] for x, heads in heads_of(share)] for share in by_rank],
            [[(batch, tokens, len(heads), x.shape[3]) for x, heads in heads_of(mine)] for tokens in layout.sizes],
        )
        whole_q, whole_k, whole_v = (layout.to_sequence_order(torch.cat(parts, 1), 1) for parts in arrived)
        out = whole_v  # with no heads it has the right shape, and keeps this rank in the backward exchanges
        if mine.q:
            out = fn(whole_q, *_evenly_grouped(whole_k, whole_v, mine, q.shape[2] // k.shape[2]), **kwargs)
            expected = (*whole_q.shape[:3], v.shape[3])
            if not isinstance(out, Tensor) or out.shape != expected:
                found = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
                raise ValueError(
                    f"fn must return one [batch, tokens, heads, head_dim] tensor, {expected}; got {found}."
                )
        (parts,) = route(
            [[part] for part in layout.to_rank_order(out.to(q.dtype), 1).split(layout.sizes, 1)],
            [[(batch, layout.local_tokens, len(share.q), v.shape[3])] for share in by_rank],
        )
        return torch.cat(parts, 2)

    return sequence_parallel


def _evenly_grouped(k: Tensor, v: Tensor, share: Heads, group_size: int) -> tuple[Tensor, Tensor]:
    """Where a rank holds unequal parts of KV groups, give each query head a copy of its own KV head."""
    owners = [head // group_size - share.kv.start for head in share.q]
    if len({owners.count(owner) for owner in owners}) == 1:
        return k, v
    return k[:, :, owners], v[:, :, owners]
