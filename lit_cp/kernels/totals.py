"""Running totals of kernel results, in the accumulation dtype. A lone part that covers every row is never copied."""

import torch
from torch import Tensor

from lit_cp.kernels import rows
from lit_cp.kernels.base import accumulation_dtype
from lit_cp.plan.schedule import Rows


class Sum:
    """The gradient of a tensor shaped as `like`. It may keep a part, and write to it, unless that is `borrowed`."""

    def __init__(self, like: Tensor, start: Tensor | None = None) -> None:
        self._like, self._total = like, start

    def add(self, where: Rows, part: Tensor, borrowed: bool = False) -> None:
        if self._total is None and not borrowed and where.as_slice == slice(0, len(self._like)):
            self._total = part
        else:
            self._total = _widened(self.result())
            rows.add(self._total, where, part)

    def result(self) -> Tensor:
        """The total so far, or zeros if nothing was added. A lone part keeps its own dtype."""
        if self._total is None:
            return self._like.new_zeros(self._like.shape, dtype=accumulation_dtype(self._like.dtype))
        return self._total


class Merge:
    """The output and lse of `q` over all the keys so far. It may keep a part, and write to it."""

    def __init__(self, q: Tensor, value_dim: int, sinks: Tensor | None) -> None:
        self._q, self._value_dim, self._sinks = q, value_dim, sinks
        self._total: tuple[Tensor, Tensor] | None = None

    def add(self, where: Rows, out: Tensor, lse: Tensor) -> None:
        """Merge in the output and lse of the queries `where` over further keys."""
        if self._total is None and self._sinks is None and where.as_slice == slice(0, len(self._q)):
            self._total = out, lse
        else:
            total_out, total_lse = self.result()
            self._total = _widened(total_out), _widened(total_lse)
            rows.merge(*self._total, where, out, lse)

    def result(self) -> tuple[Tensor, Tensor]:
        if self._total is not None:
            return self._total
        lse = self._q.new_full(self._q.shape[:2], -torch.inf, dtype=accumulation_dtype(self._q.dtype))
        if self._sinks is not None:
            lse.copy_(self._sinks)  # a sink is a key whose value is zero
        return lse.new_zeros(*lse.shape, self._value_dim), lse


def _widened(x: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x.dtype)).contiguous()
