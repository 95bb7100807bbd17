"""torch's fused CPU kernel. It takes one segment at a time, and a mask in place of a window."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lit_cp.kernels.base import FusedKernel, Gradients, Kind, Share, Softmax
from lit_cp.kernels.tiles import hidden_pairs
from lit_cp.plan.schedule import Call
from lit_cp.plan.segments import CAUSAL, FULL, Segment, Window, cover

# Halving a masked tile saves some of its hidden pairs and adds calls. On one thread the two are even when
# queries² × heads × head_dim is about this.
_BREAK_EVEN = 2**23
_BLOCK = 32  # the kernel takes this many queries at a time, or a multiple
_LARGEST = 2048  # queries or keys; a tile's results are held beside the totals
_WIDEST_MASK = 1024  # keys, beside the two slanted edges


class CpuKernel(FusedKernel):
    """The operators behind `scaled_dot_product_attention` on the CPU, called directly since they give and take lse."""

    name = "cpu"
    multiple = 1

    def supports(self, kind: Kind) -> bool:
        return kind.device.type == "cpu" and not kind.softcap and not kind.dropout

    def divide(self, call: Call, q: Tensor) -> Share:
        """Masked tiles are kept small: the kernel computes hidden pairs too, 256 a query even with `is_causal`."""
        size = math.isqrt(_BREAK_EVEN * torch.get_num_threads() // (q.shape[1] * q.shape[2]))
        if call.window == CAUSAL and size > 256:  # tiles that large save less than merging them costs
            return Share(_pieces(call, call.q.longest))
        return Share(_pieces(call, min(max(size, 2 * _BLOCK), 512)))

    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *map(_heads_first, qkv), **_keywords(call, softmax, qkv[0].dtype)
        )
        return _tokens_first(out), _tokens_first(lse)

    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *map(_heads_first, tensors), **_keywords(call, softmax, tensors[0].dtype)
        )
        return _tokens_first(dq), _tokens_first(dk), _tokens_first(dv)


def _pieces(call: Call, size: int) -> list[Call]:
    return [Call.of(tile) for segment in call.segments() for tile in _tiles(segment, size)]


def _tiles(segment: Segment, size: int) -> Iterator[Segment]:
    """Halve a segment until every part is small, and masked ones smaller still."""
    q, k, window = segment
    if window == FULL:
        too_tall, too_wide = len(q) > _LARGEST, len(k) > _LARGEST
    else:
        slides = None not in window  # two slanted edges, and halving it adds one call where a triangle adds two
        too_tall, too_wide = len(q) > (size // 2 if slides else size), len(k) > 2 * len(q) + _WIDEST_MASK
    if not too_tall and not too_wide:
        yield segment
        return
    for block in [(q, half) for half in _halves(k)] if too_wide else [(half, k) for half in _halves(q)]:
        for part in cover(*block, segment.band):
            yield from _tiles(part, size)


def _halves(rows: range) -> tuple[range, range]:
    middle = max(round(len(rows) / 2 / _BLOCK), 1) * _BLOCK
    return rows[:middle], rows[middle:]


def _keywords(call: Call, softmax: Softmax, dtype: torch.dtype) -> dict[str, Any]:
    mask = None if call.window in (FULL, CAUSAL) else _mask(len(call.q), len(call.k), call.window, dtype)
    return {"dropout_p": 0.0, "is_causal": call.window == CAUSAL, "attn_mask": mask, "scale": softmax.scale}


@lru_cache(maxsize=8)
def _mask(queries: int, keys: int, window: Window, dtype: torch.dtype) -> Tensor | None:
    tile = Segment(range(queries), range(keys), window)
    hidden = hidden_pairs(tile.q, tile.k, tile.band, torch.device("cpu"))
    return None if hidden is None else torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)
