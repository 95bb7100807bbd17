"""Ulysses: trade tokens for heads around the ring, a stage of heads at a time so that the trade overlaps attention."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lit_cp.comm.exchange import Exchange, Post
from lit_cp.context.ring import Ring, Saved, sink_gradient
from lit_cp.kernels.base import accumulation_dtype
from lit_cp.plan import heads as head_plan
from lit_cp.plan.heads import Heads, Stage
from lit_cp.plan.partition import even_sizes

ByPeer = dict[int, Sequence[Tensor]]


def empty_by_head(q: Tensor, k: Tensor, v: Tensor, tokens: int, share: Heads) -> list[Tensor]:
    """Room for one rank's share of the heads, over `tokens` tokens."""
    return [x.new_empty(tokens, len(heads), x.shape[2]) for x, heads in ((q, share.q), (k, share.kv), (v, share.kv))]


@dataclass(frozen=True)
class HeadExchange:
    """`ring.stride` consecutive ranks pool their `tokens` tokens, and each runs the ring on some of the heads.

    Tensors "by token" hold this rank's tokens and all heads; tensors "by head" hold all the pooled tokens and this
    rank's heads.
    """

    ring: Ring
    post: Post
    tokens: int
    heads: int
    kv_heads: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Saved]:
        qkv = empty_by_head(q, k, v, self.tokens, self._share)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        results = []

        def attend(stage: Stage, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
            stage_sinks = None if sinks is None else sinks[stage.q.start : stage.q.stop]
            q, k, v = self._mine(qkv, stage.q, stage.kv)
            results.append(self._ring_for(stage).forward(q, k, v, stage_sinks))
            return results[-1][:1]

        self._pipeline(
            [q, k, v], lambda stage: self._mine(qkv, stage.q, stage.arriving), attend, [out], fp8=self.ring.fp8
        )
        return out, Saved(*qkv, *(_side_by_side(parts) for parts in zip(*results)))

    def backward(
        self, dout: Tensor, saved: Saved, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        dq = dout.new_empty(len(dout), self.heads, saved.q.shape[2])
        # A KV head that several ranks share gets a gradient from each.
        is_shared = sum(len(share.kv) for share in self._shares) > self.kv_heads
        wide = accumulation_dtype(dout.dtype)
        dk, dv = (
            dout.new_zeros(shape, dtype=wide) if is_shared else dout.new_empty(shape)
            for shape in ((len(dout), self.kv_heads, x.shape[2]) for x in (saved.k, saved.v))
        )
        unfinished: list[Tensor] = []  # dK and dV of a head that the next stage uses too

        dsinks = None if sinks is None else sinks.new_zeros(sinks.shape)

        def room(stage: Stage) -> Sequence[Tensor]:
            return [dout.new_empty(self.tokens, len(stage.q), dout.shape[2])]

        def attend(stage: Stage, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
            out, lse = (self._mine([x], stage.q)[0] for x in (saved.out, saved.lse))
            q, k, v = self._mine(saved[:3], stage.q, stage.kv)
            mine, heads = Saved(q, k, v, out, lse), slice(stage.q.start, stage.q.stop)
            if sinks is not None and dsinks is not None:
                dsinks[heads] = sink_gradient(sinks[heads], arrived[0], mine)
            dq, *dkv = self._ring_for(stage).backward(arrived[0], mine)
            for index in range(len(unfinished)):  # one at a time, so that each narrow copy is freed at once
                dkv[index] = unfinished.pop(0).to(wide).add_(dkv[index])
            unfinished[:] = [] if stage.finished == stage.kv else dkv
            return dq, *(x[:, : len(stage.finished)] for x in dkv)

        self._pipeline([dout], room, attend, [dq, dk, dv], summed=(1, 2) if is_shared else ())
        return dq, dk, dv, dsinks

    def _pipeline(
        self,
        inputs: Sequence[Tensor],
        room: Callable[[Stage], Sequence[Tensor]],
        attend: Callable[[Stage, Sequence[Tensor]], Sequence[Tensor]],
        outputs: Sequence[Tensor],
        fp8: bool = False,
        summed: Container[int] = (),
    ) -> None:
        """While a stage attends, the next one's inputs arrive and the last one's outputs leave.

        A stage's inputs arrive in its `room`, which `attend` is given. It returns the stage's outputs by head. They
        overwrite `outputs`, or add to those that `summed` numbers.
        """

        def start(sends: ByPeer, targets: ByPeer, summed: Container[int] = ()) -> Callable[[], None]:
            own = zip(targets.pop(self.ring.rank), sends.pop(self.ring.rank))
            shapes = {rank: [x.shape for x in tensors] for rank, tensors in targets.items()}
            exchange = Exchange(self.post, sends, shapes, inputs[0], fp8)
            for index, (target, x) in enumerate(own):  # this rank's own part needs no message
                (target.add_ if index in summed else target.copy_)(x)
            return lambda: exchange.wait_into(targets, summed)

        def fetch(by_rank: Sequence[Stage]) -> tuple[Sequence[Tensor], Callable[[], None]]:
            sends = self._by_peer(_heads(inputs, stage.q, stage.arriving) for stage in by_rank)
            targets = room(by_rank[self._index])
            return targets, start(sends, self._split_tokens(targets))

        stages = head_plan.stages(self.heads, self.kv_heads, self.ring.stride, self._keeps_groups_whole)
        (arriving, arrive), leave = fetch(stages[0]), lambda: None
        for index, by_rank in enumerate(stages):
            arrive()
            arrived = arriving
            arriving, arrive = fetch(stages[index + 1]) if index + 1 < len(stages) else ((), lambda: None)
            sends = self._split_tokens(attend(by_rank[self._index], arrived))
            del arrived
            leave()
            leave = start(sends, self._by_peer(_heads(outputs, stage.q, stage.finished) for stage in by_rank), summed)
            del sends
        leave()

    def _by_peer(self, parts: Iterable[Sequence[Tensor]]) -> ByPeer:
        return dict(enumerate(parts, start=self.ring.rank - self._index))

    def _split_tokens(self, by_head: Sequence[Tensor]) -> ByPeer:
        return self._by_peer(zip(*(x.split(even_sizes(self.tokens, self.ring.stride)) for x in by_head)))

    def _mine(self, by_head: Sequence[Tensor], q: range, kv: range = range(0)) -> list[Tensor]:
        return _heads(by_head, q, kv, held=self._share)

    def _ring_for(self, stage: Stage) -> Ring:
        return replace(self.ring, softmax=replace(self.ring.softmax, seed=self.ring.softmax.seed + stage.q.start))

    @property
    def _keeps_groups_whole(self) -> bool:
        """A ring would fetch a divided KV group once a stage, and light attention has nothing to hide.

        All ranks must answer alike, so the plan is consulted only in a ring of one, where they share it.
        """
        has_ring = self.ring.size > self.ring.stride
        return has_ring or self.ring.plan.local_pairs < head_plan.KEYS_WORTH_STAGING * self.tokens

    @property
    def _index(self) -> int:
        return self.ring.rank % self.ring.stride

    @cached_property
    def _shares(self) -> list[Heads]:
        return head_plan.shares(self.heads, self.kv_heads, self.ring.stride)

    @property
    def _share(self) -> Heads:
        return self._shares[self._index]


def _heads(tensors: Sequence[Tensor], q: range, kv: range, held: Heads | None = None) -> list[Tensor]:
    """Query heads `q` of the first tensor and KV heads `kv` of the others, which hold all heads or just `held`."""
    q_first, kv_first = (held.q.start, held.kv.start) if held else (0, 0)
    wanted = [(q, q_first), (kv, kv_first), (kv, kv_first)]
    return [x.narrow(1, heads.start - first if heads else 0, len(heads)) for x, (heads, first) in zip(tensors, wanted)]


def _side_by_side(stages: tuple[Tensor, ...]) -> Tensor:
    return stages[0].contiguous() if len(stages) == 1 else torch.cat(stages, 1)
