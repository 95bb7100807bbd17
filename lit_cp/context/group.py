"""The ranks that share a sequence, and the layout of one sequence over them."""

import operator
from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lit_cp.comm.agreement import agree
from lit_cp.comm.collectives import Route, all_reduce
from lit_cp.kernels import rows
from lit_cp.kernels.choose import require_kernel_name
from lit_cp.plan.degrees import require_size, require_ulysses_fits
from lit_cp.plan.partition import even_sizes, partition
from lit_cp.plan.schedule import Rows

# A torch operator takes no Python object, so it is handed the group's name.
GROUPS: WeakValueDictionary[str, "ContextParallelGroup"] = WeakValueDictionary()
_names = count()

SAME_CALLS = "Every rank of the group must make the same calls in the same order, with the same layout and options."


class ContextParallelGroup:
    """Ranks that share each sequence: a ring of Ulysses groups, each of `ulysses_size` consecutive ranks.

    Args:
        process_group: the ranks; by default all of them, or this process alone if torch.distributed is not set up.
        ulysses_size: 1 is ring attention, the group's size is Ulysses, and any other divisor is a hybrid.
        fp8: send forward activations as FP8. This is the one option that is not exact.
        kernel: the attention kernel's name, or "auto" for the fastest that supports each call.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        ulysses_size: int = 1,
        fp8: bool = False,
        *,
        kernel: str = "auto",
    ) -> None:
        self.process_group: Any = process_group or dist.group.WORLD
        self.size: int = 1 if self.process_group is None else dist.get_world_size(self.process_group)
        self.rank: int = 0 if self.process_group is None else dist.get_rank(self.process_group)
        if self.rank < 0:
            raise ValueError("This rank is not in process_group. Make a ContextParallelGroup on its members only.")
        require_size("ulysses_size", ulysses_size, auto=False)
        require_ulysses_fits(ulysses_size, self.size)
        require_kernel_name(kernel)
        self.ulysses_size, self.fp8, self.kernel = ulysses_size, fp8, kernel
        self.name = str(next(_names))
        GROUPS[self.name] = self

    @classmethod
    def alone(cls, kernel: str = "auto") -> "ContextParallelGroup":
        """This process by itself, even inside a distributed job."""
        group = cls(kernel=kernel)
        group.process_group, group.size, group.rank = None, 1, 0
        return group

    @property
    def ring_size(self) -> int:
        return self.size // self.ulysses_size

    def layout(self, seq_len: int, causal: bool = True, cu_seqlens: Sequence[int] | Tensor | None = None) -> "Layout":
        """Decide which rank owns which tokens. Sends nothing; one layout serves every layer of a forward pass.

        `cu_seqlens` holds the documents' bounds, from 0 to `seq_len`. They apply to every row of a batch.
        """
        return Layout(self, _document_bounds(seq_len, cu_seqlens), bool(causal))

    def all_reduce(self, x: Tensor) -> Tensor:
        """The differentiable sum over the group: it turns a loss over local tokens into the whole sequence's."""
        return all_reduce(x, self.process_group)

    def agree(self, facts: dict[str, Any]) -> None:
        """Raise on every rank if `facts` differ between them."""
        if self.size > 1:
            agree(self.process_group, facts, SAME_CALLS)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextParallelGroup":
        return self  # a copy of a module talks to the same ranks

    def __repr__(self) -> str:
        return f"ContextParallelGroup(ring={self.ring_size}, ulysses={self.ulysses_size}, fp8={self.fp8})"


class Layout:
    """Which tokens of a sequence each rank owns. Made by `ContextParallelGroup.layout`.

    Attributes:
        positions: where this rank's tokens stand in the whole sequence, ascending, as a CPU tensor.
        sizes: how many tokens each rank owns.
    """

    def __init__(self, group: ContextParallelGroup, bounds: tuple[int, ...], causal: bool) -> None:
        self.group, self.bounds, self.causal = group, bounds, causal
        self.seq_len, self.ulysses_size = bounds[-1], group.ulysses_size
        self.cu_seqlens = torch.tensor(bounds, device="cpu")
        spans = partition(bounds, causal, group.ring_size)
        ring_tokens = [sum(span.tokens for span in held) for held in spans]
        self.sizes = [size for tokens in ring_tokens for size in even_sizes(tokens, self.ulysses_size)]
        self.local_tokens, self.ring_tokens = self.sizes[group.rank], ring_tokens[group.rank // self.ulysses_size]

        runs = [range(span.start, span.stop) for held in spans for span in held]
        starts = list(accumulate(map(len, runs), initial=0))
        first = sum(self.sizes[: group.rank])
        mine = (run[max(first - at, 0) : max(first + self.local_tokens - at, 0)] for run, at in zip(runs, starts))
        in_order = sorted(zip(runs, starts), key=lambda pair: pair[0].start)
        self._mine = Rows(tuple(filter(None, mine)))
        self._rank_order = Rows(tuple(runs))
        self._sequence_order = Rows(tuple(range(at, at + len(run)) for run, at in in_order))
        self.positions = rows.index(self._mine, torch.device("cpu")).clone()

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a tensor that holds the whole sequence along `dim`."""
        _require_length("shard", x, dim, self.seq_len, "the whole sequence")
        if torch.compiler.is_compiling():
            return x.index_select(dim, self.positions.to(x.device))
        return x.index_select(dim, rows.index(self._mine, x.device))

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence, in order, on every rank. Backward sums the ranks' gradients."""
        _require_length("gather", x, dim, self.local_tokens, "this rank's tokens")
        if self.group.size == 1:
            return x
        dim %= x.ndim
        shapes = [(*x.shape[:dim], size, *x.shape[dim + 1 :]) for size in self.sizes]
        self.group.agree(self.facts("layout.gather") | {"rank 0's shape": shapes[0], "the dtype": x.dtype})
        (parts,) = Route(self.group.process_group, [[x]] * self.group.size, [[shape] for shape in shapes]).wait()
        return self.to_sequence_order(torch.cat(parts, dim), dim)

    def to_sequence_order(self, x: Tensor, dim: int) -> Tensor:
        """Reorder the whole sequence from rank by rank to first token to last."""
        return rows.take(x, self._sequence_order, dim)

    def to_rank_order(self, x: Tensor, dim: int) -> Tensor:
        return rows.take(x, self._rank_order, dim)

    def facts(self, operation: str) -> dict[str, Any]:
        return layout_facts(operation, self.bounds, self.causal, self.ulysses_size)

    def __repr__(self) -> str:
        return f"Layout(seq_len={self.seq_len}, documents={len(self.bounds) - 1}, causal={self.causal}, {self.group})"


def layout_facts(operation: str, bounds: tuple[int, ...], causal: bool, ulysses_size: int) -> dict[str, Any]:
    """What ranks must agree on before they exchange anything under a layout."""
    return {
        "the operation": operation,
        "the sequence length (seq_len)": bounds[-1],
        "the document bounds (cu_seqlens)": bounds,
        "causal": causal,
        "ulysses_size": ulysses_size,
    }


def _require_length(method: str, x: Tensor, dim: int, length: int, what: str) -> None:
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != length:
        raise ValueError(f"layout.{method} needs {what} ({length}) along dim={dim}, but the shape is {tuple(x.shape)}.")


def _document_bounds(seq_len: int, cu_seqlens: Sequence[int] | Tensor | None) -> tuple[int, ...]:
    given = (
        [0, seq_len] if cu_seqlens is None else cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else cu_seqlens
    )
    try:
        seq_len, bounds = operator.index(seq_len), [operator.index(bound) for bound in given]
    except TypeError:
        raise ValueError("seq_len must be an integer, and cu_seqlens a flat list or tensor of integers.") from None
    if seq_len < 1:
        raise ValueError(f"seq_len must be at least 1, but is {seq_len}.")
    if bounds[:1] != [0] or bounds[-1] != seq_len:
        raise ValueError(
            f"cu_seqlens must start at 0 and end at seq_len={seq_len}, but it starts {bounds[:3]} and ends "
            f"{bounds[-3:]}. Pass the documents' bounds, not their lengths."
        )
    for a, b in pairwise(bounds):
        if b < a:
            raise ValueError(f"cu_seqlens must not decrease, but {a} is followed by {b}.")
    return tuple(dict.fromkeys(bounds))  # empty documents drop out
