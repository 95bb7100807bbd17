"""Attention on the host, for the stand-ins of the fused CUDA kernels. Tensors are `[tokens, heads, head_dim]`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

_cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Problem:
    """Packed sequences, in each of which the last query is aligned with the last key.

    A query sees `left` keys before its own and `right` keys after it. None is no limit, and causal is `right=0`.
    """

    q_bounds: Sequence[int]
    k_bounds: Sequence[int]
    left: int | None
    right: int | None
    scale: float
    dropout_p: float = 0.0
    seed: int = 0

    def sequences(self) -> Iterator[tuple[slice, slice]]:
        for queries, keys in zip(pairwise(self.q_bounds), pairwise(self.k_bounds), strict=True):
            yield slice(*queries), slice(*keys)

    def visible_keys(self, queries: slice, keys: slice) -> tuple[np.ndarray, np.ndarray]:
        """For each query of a sequence, its first key and the end of its keys."""
        count = keys.stop - keys.start
        own = np.arange(count - (queries.stop - queries.start), count)
        first = np.zeros_like(own) if self.left is None else own - self.left
        stop = np.full_like(own, count) if self.right is None else own + self.right + 1
        return first.clip(0, count), stop.clip(0, count)

    def pairs(self) -> int:
        """The visible query-key pairs of one head."""
        spans = (self.visible_keys(*sequence) for sequence in self.sequences())
        return sum(int((stop - first).sum()) for first, stop in spans)


def forward(problem: Problem, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> None:
    """Fill `out`, and `lse`, which is `[heads, tokens]`. A query that sees no key gets 0 and +inf, as in flash."""
    generator = torch.Generator().manual_seed(problem.seed)
    for queries, keys in problem.sequences():
        first, stop = problem.visible_keys(queries, keys)
        if (first < stop).any():
            inputs = [_heads_first(x) for x in (q[queries], k[keys], v[keys])]
            if problem.dropout_p:
                weights, part_lse = _weights(problem, queries, keys, *inputs[:2])
                part = (weights * _dropout_factors(problem, weights, generator)) @ _for_each_head(inputs[2], q.shape[1])
            else:
                part, part_lse = _cpu_forward(*inputs, **_cpu_settings(problem, queries, keys))
            out[queries], lse[:, queries] = part[0].transpose(0, 1), part_lse[0]
        blind = torch.from_numpy(first >= stop)
        out[queries][blind], lse[:, queries][:, blind] = 0, torch.inf


def backward(problem: Problem, saved: Sequence[Tensor], lse: Tensor, gradients: Sequence[Tensor]) -> None:
    """Fill the gradients of q, k and v from `saved`: dout, q, k, v and out. `out` and `lse` may cover further keys."""
    generator = torch.Generator().manual_seed(problem.seed)
    for queries, keys in problem.sequences():
        first, stop = problem.visible_keys(queries, keys)
        if not (first < stop).any():
            for gradient, rows in zip(gradients, (queries, keys, keys)):
                gradient[rows] = 0
            continue
        inputs = [_heads_first(x[rows]) for x, rows in zip(saved, (queries, queries, keys, keys, queries))]
        if problem.dropout_p:
            parts = _backward_with_dropout(problem, queries, keys, inputs, lse[None, :, queries], generator)
        else:
            parts = _cpu_backward(*inputs, lse[None, :, queries], **_cpu_settings(problem, queries, keys))
        for gradient, rows, part in zip(gradients, (queries, keys, keys), parts):
            gradient[rows] = part[0].transpose(0, 1)


def _heads_first(x: Tensor) -> Tensor:
    return x.float().transpose(0, 1)[None]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1)


def _bias(problem: Problem, queries: slice, keys: slice) -> Tensor:
    first, stop = (torch.from_numpy(x)[:, None] for x in problem.visible_keys(queries, keys))
    key = torch.arange(keys.stop - keys.start)
    return torch.where((first <= key) & (key < stop), 0.0, -torch.inf).float()


def _cpu_settings(problem: Problem, queries: slice, keys: slice) -> dict[str, object]:
    # The CPU kernel aligns the first query with the first key, which is the same only in a square.
    is_square = queries.stop - queries.start == keys.stop - keys.start
    is_causal = (problem.left, problem.right) == (None, 0) and is_square
    needs_bias = not is_causal and (problem.left, problem.right) != (None, None)
    bias = _bias(problem, queries, keys) if needs_bias else None
    return {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": bias, "scale": problem.scale}


def _weights(
    problem: Problem, queries: slice, keys: slice, q: Tensor, k: Tensor, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The dense attention weights and their lse, for dropout, which the CPU kernel lacks."""
    scores = q @ _for_each_head(k, q.shape[1]).mT * problem.scale + _bias(problem, queries, keys)
    lse = scores.logsumexp(-1) if lse is None else lse
    return (scores - lse[..., None]).exp(), lse


def _dropout_factors(problem: Problem, weights: Tensor, generator: torch.Generator) -> Tensor:
    return (torch.rand(weights.shape, generator=generator) >= problem.dropout_p) / (1 - problem.dropout_p)


def _backward_with_dropout(
    problem: Problem, queries: slice, keys: slice, inputs: Sequence[Tensor], lse: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    dout, q, k, v, out = inputs
    heads, kv_heads = q.shape[1], k.shape[1]
    weights, _ = _weights(problem, queries, keys, q, k, lse)
    factors = _dropout_factors(problem, weights, generator)
    dweights = dout @ _for_each_head(v, heads).mT * factors
    dscores = weights * (dweights - (dout * out).sum(-1, keepdim=True)) * problem.scale
    dk, dv = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (dscores.mT @ q, (weights * factors).mT @ dout))
    return dscores @ _for_each_head(k, heads), dk, dv
