"""Attention in plain PyTorch, a tile at a time: every option, on any device, in memory linear in length."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lit_cp.kernels.base import Gradients, Kernel, Kind, Softmax, accumulation_dtype
from lit_cp.kernels.tiles import cut, hidden_pairs, query_tiles
from lit_cp.plan.schedule import Call


class _Tile(NamedTuple):
    queries: range
    keys: range
    scores: Tensor  # [kv_heads, group, queries, keys], -inf where masked
    slope: Tensor | float  # d scores / d (q . k)
    kept: Tensor | float  # dropout's mask, divided by the probability of keeping


class TiledKernel(Kernel):
    """FlashAttention's algorithm, with an online softmax. It is the last resort, and the other kernels' reference."""

    name = "tiled"

    def supports(self, kind: Kind) -> bool:
        return True

    def forward(self, call: Call, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        dtype, kv_heads = accumulation_dtype(q.dtype), k.shape[1]
        out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=dtype)
        # Finite, so that a row with no visible key in its first tile gives weights of 0 and not NaN.
        lse = q.new_full((*q.shape[:2], 1), torch.finfo(dtype).min, dtype=dtype)
        for tile in _tiles(call, softmax, q, k):
            old_out, old_lse = _grouped(out, tile.queries, kv_heads), _grouped(lse, tile.queries, kv_heads)
            new_lse = torch.logaddexp(old_lse, tile.scores.logsumexp(-1, keepdim=True))
            weights = tile.scores.sub_(new_lse).exp_().mul_(tile.kept)
            old_out.mul_((old_lse - new_lse).exp_()).add_(weights @ _grouped(v, tile.keys, kv_heads))
            old_lse.copy_(new_lse)
        return out, lse[..., 0]

    def backward(
        self, call: Call, softmax: Softmax, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        kv_heads = k.shape[1]
        dq, dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        for tile in _tiles(call, softmax, q, k):
            q_, out_, dout_, lse_, dq_ = (
                _grouped(x, tile.queries, kv_heads) for x in (q, out, dout, lse[..., None], dq)
            )
            k_, v_, dk_, dv_ = (_grouped(x, tile.keys, kv_heads) for x in (k, v, dk, dv))
            weights = tile.scores.sub_(lse_).exp_()
            dv_.add_(((weights * tile.kept).mT @ dout_).sum(1, keepdim=True))
            dweights = (dout_ @ v_.mT).mul_(tile.kept)
            dscores = dweights.sub_((dout_ * out_).sum(-1, keepdim=True)).mul_(weights).mul_(tile.slope)
            dq_.add_(dscores @ k_)
            dk_.add_((dscores.mT @ q_).sum(1, keepdim=True))
        return dq, dk, dv


def _tiles(call: Call, softmax: Softmax, q: Tensor, k: Tensor) -> Iterator[_Tile]:
    """Yield each tile's masked scores.

    Both passes walk the same tiles in the same order, and so draw the same dropout masks.
    """
    size, kv_heads = 1024 if q.is_cuda else 256, k.shape[1]
    generator = torch.Generator(q.device).manual_seed(softmax.seed) if softmax.dropout_p else None
    for segment in call.packed_segments():
        for queries, all_keys in query_tiles(segment, size):
            scaled_q = _grouped(q, queries, kv_heads) * softmax.scale
            for keys in (all_keys[start : start + size] for start in range(0, len(all_keys), size)):
                scores = scaled_q @ _grouped(k, keys, kv_heads).mT
                slope: Tensor | float = softmax.scale
                kept: Tensor | float = 1.0
                if softmax.softcap is not None:
                    slope = (1 - scores.div_(softmax.softcap).tanh_().square()).mul_(softmax.scale)
                    scores.mul_(softmax.softcap)
                if (hidden := hidden_pairs(queries, keys, segment.band, q.device)) is not None:
                    scores.masked_fill_(hidden, -torch.inf)
                if softmax.dropout_p:
                    keep = 1 - softmax.dropout_p
                    kept = scores.new_empty(scores.shape).bernoulli_(keep, generator=generator).div_(keep)
                yield _Tile(queries, keys, scores, slope, kept)


def _grouped(x: Tensor, rows: range, kv_heads: int) -> Tensor:
    """`[kv_heads, group, rows, head_dim]` in the accumulation dtype: a view if `x` already has that dtype."""
    return cut(x, rows).unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3).to(accumulation_dtype(x.dtype))
