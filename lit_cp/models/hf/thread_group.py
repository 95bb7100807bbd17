"""A context group of two threads, for the model check. It needs no process group, and one failure cannot hang it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from lit_cp.compat.torch_compat import close_checkpoints
from lit_cp.context.attention import attention
from lit_cp.context.group import ContextParallelGroup
from lit_cp.context.layout import Layout
from lit_cp.distributed.sequence_collectives import SequenceGroup
from lit_cp.plan.traffic import Expected

T = TypeVar("T")
RANKS = 2


class ThreadGroup(ContextParallelGroup):
    def __init__(self, rank: int, barrier: threading.Barrier, board: list[Any]) -> None:
        self.size, self.ulysses_size, self.rank = RANKS, 1, rank
        self.is_auto, self.expected = False, Expected()
        self._barrier, self._board = barrier, board

    def share(self, value: T) -> list[T]:
        """Each thread's value."""
        self._board[self.rank] = value
        self._barrier.wait()
        both = list(self._board)
        self._barrier.wait()
        return both

    def all_reduce(self, x: Tensor) -> Tensor:
        return torch.stack(_Swap.apply(self, *[x] * RANKS)).sum(0)

    def route(self, sends: Sequence[Sequence[Tensor]], shapes: object) -> list[list[Tensor]]:
        return [list(_Swap.apply(self, *by_rank)) for by_rank in zip(*sends)]

    def agree(self, facts: dict[str, Any]) -> None:
        pass


class ThreadRows(SequenceGroup):
    """The same threads, as tensor ranks."""

    def __init__(self, group: ThreadGroup) -> None:
        self._threads, self.size, self.rank = group, group.size, group.rank

    def total(self, x: Tensor) -> Tensor:
        return self._threads.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.cat(self._threads.share(x.clone()))


class _Swap(torch.autograd.Function):
    """An all-to-all, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, group: ThreadGroup, *sends: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(theirs[group.rank].detach().clone() for theirs in group.share(sends))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(theirs[ctx.group.rank].clone() for theirs in ctx.group.share(grads))


def attend_gathered(q: Tensor, k: Tensor, v: Tensor, layout: Layout, **options: Any) -> Tensor:
    whole = Layout(ContextParallelGroup.alone(kernel="tiled"), layout.bounds, layout.causal, mask=layout.mask)
    return layout.shard(attention(layout.gather(q), layout.gather(k), layout.gather(v), whole, **options))


def on_threads(prepare: Callable[[ThreadGroup], Callable[[], T]]) -> list[T]:
    """Each rank is prepared here, in turn, and then runs on a thread of its own. Raises the error that came first."""
    barrier, board = threading.Barrier(RANKS, timeout=300), [None] * RANKS
    works = [prepare(ThreadGroup(rank, barrier, board)) for rank in range(RANKS)]

    def run(work: Callable[[], T]) -> T:
        try:
            return work()
        except BaseException as error:
            barrier.abort()
            close_checkpoints(error)
            raise

    with ThreadPoolExecutor(RANKS) as pool:
        runs = [pool.submit(run, work) for work in works]
    runs.sort(key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
    return [run.result() for run in runs]
