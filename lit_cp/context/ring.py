"""The executor: runs a plan, fetching each step's KV rows while the step before it computes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lit_cp.comm.exchange import Exchange
from lit_cp.kernels import rows
from lit_cp.kernels.base import Gradients, Kernel, Softmax, accumulation_dtype
from lit_cp.kernels.choose import choose
from lit_cp.plan.schedule import Call, Plan, Step


class Saved(NamedTuple):
    """All that backward needs. `[tokens, heads, head_dim]`, and `[tokens, heads]` for lse."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor


@dataclass(frozen=True)
class Ring:
    """Attention over the ranks of `group` that are `stride` apart."""

    group: dist.ProcessGroup
    rank: int
    stride: int
    plan: Plan
    kernels: list[Kernel]
    softmax: Softmax
    fp8: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and lse of this rank's queries over every key that they see."""
        if sinks is None and (call := self._only_call(q)):
            out, lse = choose(self.kernels, call, q).forward(call, self._softmax(0, 0), q, k, v)
            return out.to(q.dtype), lse

        fetched = self._fetch_each_step(k, v)
        dtype = accumulation_dtype(q.dtype)
        out, lse = (
            q.new_zeros((*q.shape[:2], v.shape[2]), dtype=dtype),
            q.new_full(q.shape[:2], -torch.inf, dtype=dtype),
        )
        if sinks is not None:
            lse.copy_(sinks)  # a sink is a key whose value is zero

        def attend(calls: Iterable[Call], phase: int, k: Tensor, v: Tensor) -> None:
            for index, call in enumerate(calls if q.numel() else ()):
                queries = rows.take(q, call.q)
                part = choose(self.kernels, call, queries).forward(
                    call, self._softmax(phase, index), queries, rows.take(k, call.k), rows.take(v, call.k)
                )
                rows.merge(out, lse, call.q, *part)

        attend(self.plan.before, 0, k, v)
        attend(self.plan.after, -1, k, v)
        for step, their_kv in fetched:
            attend(step.calls, step.distance, *their_kv)
        return out.to(q.dtype), lse

    def backward(self, dout: Tensor, saved: Saved) -> Gradients:
        """Gradients in at least the inputs' precision. Each step's dKV goes straight back to its owner."""
        q, k, v, out, lse = saved
        if call := self._only_call(q):
            return choose(self.kernels, call, q).backward(call, self._softmax(0, 0), dout, *saved)

        fetched = self._fetch_each_step(k, v)
        dq, *dkv = _zero_gradients(q, k, v)

        def attend(calls: Iterable[Call], phase: int, k: Tensor, v: Tensor, dkv: list[Tensor]) -> None:
            for index, call in enumerate(calls if q.numel() else ()):
                dout_, q_, out_, lse_ = (rows.take(x, call.q) for x in (dout, q, out, lse))
                parts = choose(self.kernels, call, q_).backward(
                    call, self._softmax(phase, index), dout_, q_, rows.take(k, call.k), rows.take(v, call.k), out_, lse_
                )
                for total, where, part in zip((dq, *dkv), (call.q, call.k, call.k), parts):
                    rows.add(total, where, part)

        def collect(returning: list[tuple[Step, Exchange]]) -> None:
            for step, exchange in returning:
                for total, part in zip(dkv, exchange.wait()[self._peer(step.distance)]):
                    rows.add(total, step.send, part)

        attend(self.plan.before, 0, k, v, dkv)
        returning: list[tuple[Step, Exchange]] = []
        for step, their_kv in fetched:
            their_dkv = _zero_gradients(*their_kv)
            attend(step.calls, step.distance, their_kv[0], their_kv[1], their_dkv)
            collect(returning)
            returning = [(step, self._shift(-step.distance, their_dkv, len(step.send), like=k))]
            del their_kv, their_dkv
        attend(self.plan.after, -1, k, v, dkv)
        collect(returning)
        return dq, dkv[0], dkv[1]

    def _fetch_each_step(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
        """The first fetch starts now; each later one starts as the one before it is handed over."""
        fetches = (
            self._shift(step.distance, [rows.take(k, step.send), rows.take(v, step.send)], step.fetch, k, self.fp8)
            for step in self.plan.steps
        )
        in_flight = [next(fetches)] if self.plan.steps else []

        def hand_over(step: Step) -> tuple[Step, list[Tensor]]:
            arrived = in_flight.pop().wait()[self._peer(-step.distance)]
            if step is not self.plan.steps[-1]:
                in_flight.append(next(fetches))
            return step, arrived

        return map(hand_over, self.plan.steps)

    def _shift(
        self, distance: int, tensors: list[Tensor], arriving_rows: int, like: Tensor, fp8: bool = False
    ) -> Exchange:
        shapes = [(arriving_rows, *x.shape[1:]) for x in tensors]
        return Exchange(self.group, {self._peer(distance): tensors}, {self._peer(-distance): shapes}, like, fp8)

    def _peer(self, distance: int) -> int:
        return (self.rank + distance * self.stride) % self.group.size()

    def _only_call(self, q: Tensor) -> Call | None:
        """A plan of one call covers every row in order, and needs no accumulators."""
        return self.plan.before[0] if not self.plan.steps and len(self.plan.before) == 1 and q.numel() else None

    def _softmax(self, phase: int, index: int) -> Softmax:
        """Every call on every rank gets a dropout seed of its own."""
        return replace(self.softmax, seed=hash((self.softmax.seed, self.rank, phase + 1, index)) % 2**63)


def _zero_gradients(*tensors: Tensor) -> list[Tensor]:
    return [x.new_zeros(x.shape, dtype=accumulation_dtype(x.dtype)) for x in tensors]


def sink_gradient(sinks: Tensor, dout: Tensor, saved: Saved) -> Tensor:
    """A sink takes weight from every output of its head."""
    return -((sinks - saved.lse).exp() * (dout.to(saved.lse.dtype) * saved.out).sum(-1)).sum(0)
