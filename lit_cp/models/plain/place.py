"""Which tokens of a pass this rank holds, and where they lie in a tensor."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lit_cp.context.attention import attention
from lit_cp.context.layout import Layout
from lit_cp.models.plain.plan import Style
from lit_cp.plan.mask import Mask


class Share:
    """This rank's tokens in one pass. Every sharded tensor holds it, so it reaches recomputation on any thread.

    Attributes:
        positions: of this rank's tokens, ascending, on the CPU.
        key: equal for shares of the same tokens.
        order: the token at each position of the ring's sequence, if that is not the model's order.
        styles: the parts of blocks that are given plain tensors in this pass.
        block: the one that is running.
        is_over: it belonged to a trial, which has ended.
        hook: what a user's hook that is running has asked for so far.
    """

    def __init__(self, length: int, positions: Tensor, key: Hashable) -> None:
        self.length, self.positions, self.key = length, positions, key
        self.order: Tensor | None = None
        self.styles: dict[nn.Module, Style] = {}
        self.block: nn.Module | None = None
        self.is_over = False
        self.hook: Literal["nothing", "sizes"] | None = None
        self.masks = WeakIdKeyDictionary()  # what has been read from each, since layers mostly share one
        self._rows: dict[tuple[int, int], range] = {}
        self._indices: dict[tuple[int, int, torch.device], Tensor] = {}

    def rows(self, start: int, stop: int) -> range:
        """Which of this rank's tokens lie in a run of the sequence."""
        if (start, stop) not in self._rows:
            edges = torch.searchsorted(self.positions, self.positions.new_tensor([start, stop]))
            self._rows[start, stop] = range(*edges.tolist())
        return self._rows[start, stop]

    def index(self, start: int, stop: int, device: torch.device) -> Tensor:
        """Their positions within the run."""
        if (start, stop, device) not in self._indices:
            rows = self.rows(start, stop)
            self._indices[start, stop, device] = (self.positions[rows.start : rows.stop] - start).to(device)
        return self._indices[start, stop, device]

    def gather(self, x: Tensor, dim: int) -> Tensor:
        raise NotImplementedError

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, dropout_p: float) -> Tensor:
        """On `[batch, tokens, heads, head_dim]`."""
        raise NotImplementedError

    def draw(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn`, which draws random numbers for this rank's tokens alone."""
        raise NotImplementedError

    def report(self, cause: str, block: nn.Module | None = None) -> None:
        """Something is about to run on gathered tokens: for `block`, or for the one that is running."""

    def witness(self, event: str, subject: Any = None) -> None:
        """For the probe."""


class RankShare(Share):
    """The share that a layout gives this rank. With `lengths`, it takes evenly from runs of those lengths instead."""

    def __init__(
        self,
        layout: Layout,
        own_stream: Callable[..., Any],
        report: Callable[[nn.Module, str], None] = lambda block, cause: None,
        lengths: Sequence[int] = (),
    ) -> None:
        order = _evenly(lengths, layout) if len(lengths) > 1 else None
        positions = layout.positions if order is None else order[layout.positions]
        super().__init__(layout.seq_len, positions, (layout.mask, layout.ulysses_size, *lengths))
        self.layout, self.order, self._own_stream, self._report = layout, order, own_stream, report
        self._under = {layout.mask: layout}

    def gather(self, x: Tensor, dim: int) -> Tensor:
        whole = self.layout.gather(x, dim)
        return whole if self.order is None else whole.index_select(dim, self.order.argsort().to(x.device))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, dropout_p: float) -> Tensor:
        if mask not in self._under:
            self._under[mask] = self.layout.masked(mask)
        # A sharded block runs with torch.compile switched off. FlexAttention would then form every score at once.
        with torch.compiler.set_stance("default"):
            return attention(q, k, v, self._under[mask], scale=scale, dropout_p=dropout_p)

    def draw(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._own_stream(fn, *args, **kwargs)

    def report(self, cause: str, block: nn.Module | None = None) -> None:
        if (block := self.block if block is None else block) is not None:
            self._report(block, cause)


def _evenly(lengths: Sequence[int], layout: Layout) -> Tensor:
    """The token for each of the layout's positions, so that every rank holds about as much of each run."""
    progress = torch.cat([(torch.arange(length, device="cpu").double() + 0.5) / length for length in lengths])
    by_rank = torch.cat([part.sort().values for part in progress.argsort(stable=True).split(layout.sizes)])
    return layout.to_sequence_order(by_rank, 0)


@dataclass(frozen=True)
class Place:
    """Axis `dim` of a tensor is `[outer, tokens, inner]`, flattened, for the tokens from `start` to `stop`."""

    share: Share
    dim: int
    start: int
    stop: int
    outer: int = 1
    inner: int = 1

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def size(self) -> int:
        return self.outer * self.tokens * self.inner

    @property
    def rows(self) -> range:
        return self.share.rows(self.start, self.stop)

    @property
    def local_size(self) -> int:
        return self.outer * len(self.rows) * self.inner

    @property
    def is_flat(self) -> bool:
        """Whether the axis holds nothing but tokens."""
        return self.outer == self.inner == 1

    def at(self, dim: int) -> "Place":
        return self if dim == self.dim else replace(self, dim=dim)

    def matches(self, other: "Place") -> bool:
        same_share = self.share is other.share or self.share.key == other.share.key
        return same_share and self == replace(other, share=self.share)

    def shard(self, whole: Tensor) -> Tensor:
        self.share.witness("shard")
        index = self.share.index(self.start, self.stop, whole.device)
        if self.is_flat:
            return whole.index_select(self.dim, index)
        unfolded = whole.unflatten(self.dim, (self.outer, self.tokens, self.inner))
        return unfolded.index_select(self.dim + 1, index).flatten(self.dim, self.dim + 2)

    def gather(self, local: Tensor) -> Tensor:
        share, rows, dim = self.share, self.rows, self.dim + 1
        share.hook = None
        if self.is_flat and self.tokens == share.length:
            return share.gather(local, self.dim)
        x = local.unflatten(self.dim, (self.outer, len(rows), self.inner))
        before, after = (
            x.new_zeros(*x.shape[:dim], count, *x.shape[dim + 1 :])
            for count in (rows.start, len(share.positions) - rows.stop)
        )
        whole = share.gather(torch.cat([before, x, after], dim), dim).narrow(dim, self.start, self.tokens)
        return whole.flatten(self.dim, self.dim + 2).contiguous()
