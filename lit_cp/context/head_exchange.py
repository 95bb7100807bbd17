"""Ulysses: trade tokens for heads around the ring, a stage of heads at a time so that the trade overlaps attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from lit_cp.comm.exchange import Exchange
from lit_cp.context.ring import Ring, Saved, sink_gradient
from lit_cp.kernels.base import accumulation_dtype
from lit_cp.plan import heads as head_plan
from lit_cp.plan.heads import Heads, Stage
from lit_cp.plan.partition import even_sizes

HeadsOf = Callable[[Stage], Sequence[range]]  # which heads of each tensor travel at a stage


def empty_saved(q: Tensor, k: Tensor, v: Tensor, tokens: int, share: Heads) -> Saved:
    """Room for one rank's share of the heads, over `tokens` tokens."""
    heads, kv_heads = len(share.q), len(share.kv)
    return Saved(
        q.new_empty(tokens, heads, q.shape[2]),
        k.new_empty(tokens, kv_heads, k.shape[2]),
        v.new_empty(tokens, kv_heads, v.shape[2]),
        q.new_empty(tokens, heads, v.shape[2]),
        q.new_empty((tokens, heads), dtype=accumulation_dtype(q.dtype)),
    )


@dataclass(frozen=True)
class HeadExchange:
    """`ring.stride` consecutive ranks pool their `tokens` tokens, and each runs the ring on some of the heads.

    Tensors "by token" hold this rank's tokens and all heads; tensors "by head" hold all the pooled tokens and this
    rank's heads.
    """

    ring: Ring
    tokens: int
    heads: int
    kv_heads: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Saved]:
        saved = empty_saved(q, k, v, self.tokens, self._share)
        out = q.new_empty(*q.shape[:2], v.shape[2])

        def attend(stage: Stage) -> None:
            here = self._stage_of(saved, stage)
            stage_sinks = None if sinks is None else sinks[stage.q.start : stage.q.stop]
            for target, result in zip(here[3:], self._ring_for(stage).forward(here.q, here.k, here.v, stage_sinks)):
                target.copy_(result)

        self._pipeline(
            ([q, k, v], saved[:3], lambda stage: (stage.q, stage.arriving, stage.arriving)),
            attend,
            ([out], [saved.out], lambda stage: (stage.q,)),
            is_forward=True,
        )
        return out, saved

    def backward(
        self, dout: Tensor, saved: Saved, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        dtype, tokens = accumulation_dtype(dout.dtype), len(dout)
        dout_by_head = saved.out.new_empty(saved.out.shape)
        dq_by_head = saved.q.new_empty(saved.q.shape)
        dk_by_head, dv_by_head = (x.new_zeros(x.shape, dtype=dtype) for x in (saved.k, saved.v))
        dq = dout.new_zeros(tokens, self.heads, saved.q.shape[2])
        # A KV head that several ranks share gets a gradient from each.
        dk, dv = (x.new_zeros((tokens, self.kv_heads, x.shape[2]), dtype=dtype) for x in (saved.k, saved.v))

        def attend(stage: Stage) -> None:
            parts = self._ring_for(stage).backward(self._mine(dout_by_head, stage.q), self._stage_of(saved, stage))
            self._mine(dq_by_head, stage.q).copy_(parts[0])
            self._mine(dk_by_head, stage.kv, is_kv=True).add_(parts[1])
            self._mine(dv_by_head, stage.kv, is_kv=True).add_(parts[2])

        self._pipeline(
            ([dout], [dout_by_head], lambda stage: (stage.q,)),
            attend,
            (
                [dq, dk, dv],
                [dq_by_head, dk_by_head, dv_by_head],
                lambda stage: (stage.q, stage.finished, stage.finished),
            ),
            is_forward=False,
        )
        dsinks = None
        if sinks is not None:
            mine = slice(self._share.q.start, self._share.q.stop)
            dsinks = sinks.new_zeros(sinks.shape)
            dsinks[mine] = sink_gradient(sinks[mine], dout_by_head, saved)
        return dq, dk, dv, dsinks

    def _pipeline(
        self,
        inputs: tuple[Sequence[Tensor], Sequence[Tensor], HeadsOf],
        attend: Callable[[Stage], None],
        outputs: tuple[Sequence[Tensor], Sequence[Tensor], HeadsOf],
        is_forward: bool,
    ) -> None:
        """While a stage attends, the next one's inputs arrive and the last one's outputs leave."""
        like, fp8 = inputs[0][0], self.ring.fp8 and is_forward

        def start(sends: dict[int, list[Tensor]], targets: dict[int, list[Tensor]], add: bool) -> Callable[[], None]:
            own = zip(targets.pop(self.ring.rank), sends.pop(self.ring.rank))
            shapes = {rank: [x.shape for x in tensors] for rank, tensors in targets.items()}
            exchange = Exchange(self.ring.group, sends, shapes, like, fp8)
            for target, x in own:  # this rank's own part needs no message
                (target.add_ if add else target.copy_)(x)
            return lambda: exchange.wait_into(targets, add)

        stages = head_plan.stages(self.heads, self.kv_heads, self.ring.stride, self._keeps_groups_whole)
        arrive = start(*self._pieces(stages[0], *inputs), add=False)
        leave = None
        for index, by_rank in enumerate(stages):
            arrive()
            if index + 1 < len(stages):
                arrive = start(*self._pieces(stages[index + 1], *inputs), add=False)
            attend(by_rank[self._index])
            if leave is not None:
                leave()
            by_token, by_head = self._pieces(by_rank, *outputs)
            leave = start(by_head, by_token, add=not is_forward)
        assert leave is not None
        leave()

    def _pieces(
        self, by_rank: Sequence[Stage], by_token: Sequence[Tensor], by_head: Sequence[Tensor], heads_of: HeadsOf
    ) -> tuple[dict[int, list[Tensor]], dict[int, list[Tensor]]]:
        """For each peer: its heads of my tokens, and my heads of its tokens. The first tensor has query heads."""
        peers = range(self.ring.rank - self._index, self.ring.rank - self._index + self.ring.stride)
        theirs = {
            peer: [x[:, heads.start : heads.stop] for x, heads in zip(by_token, heads_of(stage))]
            for peer, stage in zip(peers, by_rank)
        }
        mine = [
            self._mine(x, heads, is_kv=position > 0).split(even_sizes(self.tokens, len(peers)))
            for position, (x, heads) in enumerate(zip(by_head, heads_of(by_rank[self._index])))
        ]
        return theirs, {peer: list(parts) for peer, parts in zip(peers, zip(*mine))}

    def _mine(self, by_head: Tensor, heads: range, is_kv: bool = False) -> Tensor:
        first = (self._share.kv if is_kv else self._share.q).start
        return by_head.narrow(1, heads.start - first if heads else 0, len(heads))

    def _stage_of(self, saved: Saved, stage: Stage) -> Saved:
        q, out, lse = (self._mine(x, stage.q) for x in (saved.q, saved.out, saved.lse))
        k, v = (self._mine(x, stage.kv, is_kv=True) for x in (saved.k, saved.v))
        return Saved(q, k, v, out, lse)

    def _ring_for(self, stage: Stage) -> Ring:
        return replace(self.ring, softmax=replace(self.ring.softmax, seed=self.ring.softmax.seed + stage.q.start))

    @property
    def _keeps_groups_whole(self) -> bool:
        """A ring would fetch a divided KV group once a stage, and light attention has nothing to hide.

        All ranks must answer alike, so the plan is consulted only in a ring of one, where they share it.
        """
        has_ring = self.ring.group.size() > self.ring.stride
        return has_ring or self.ring.plan.local_pairs < head_plan.KEYS_WORTH_STAGING * self.tokens

    @property
    def _index(self) -> int:
        return self.ring.rank % self.ring.stride

    @cached_property
    def _share(self) -> Heads:
        return head_plan.shares(self.heads, self.kv_heads, self.ring.stride)[self._index]
