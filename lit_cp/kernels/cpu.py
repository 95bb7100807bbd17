"""torch's fused CPU kernel. It takes one segment at a time, and a mask in place of a window."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lit_cp.kernels.base import FusedKernel, Gradients, Softmax, accumulation_dtype
from lit_cp.kernels.tiles import cut, hidden_pairs, query_tiles
from lit_cp.plan.mask import CAUSAL, FULL
from lit_cp.plan.schedule import Call


class CpuKernel(FusedKernel):
    name = "cpu"
    multiple = 1

    def supports(self, device: torch.device, dtype: torch.dtype, head_dim: int, softmax: Softmax) -> bool:
        return device.type == "cpu" and softmax.softcap is None and not softmax.dropout_p

    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = qkv
        outs, lses = [], []
        for queries, keys, mask in _pieces(call, q.dtype):
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                _heads_first(q, queries), _heads_first(k, keys), _heads_first(v, keys),
                0.0, call.window == CAUSAL, attn_mask=mask, scale=softmax.scale,
            )  # fmt: skip
            outs.append(_tokens_first(out))
            lses.append(_tokens_first(lse))
        return (outs[0], lses[0]) if len(outs) == 1 else (torch.cat(outs), torch.cat(lses))

    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        dout, q, k, v, out, lse = tensors
        totals: list[Tensor] = []
        for queries, keys, mask in _pieces(call, q.dtype):
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                _heads_first(dout, queries), _heads_first(q, queries), _heads_first(k, keys), _heads_first(v, keys),
                _heads_first(out, queries), _heads_first(lse, queries),
                0.0, call.window == CAUSAL, attn_mask=mask, scale=softmax.scale,
            )  # fmt: skip
            dq, dk, dv = map(_tokens_first, parts)
            if len(queries) == len(q):
                return dq, dk, dv
            if not totals:
                totals = [
                    q.new_empty(q.shape),
                    *(x.new_zeros(x.shape, dtype=accumulation_dtype(x.dtype)) for x in (k, v)),
                ]
            cut(totals[0], queries).copy_(dq)
            cut(totals[1], keys).add_(dk)
            cut(totals[2], keys).add_(dv)
        return totals[0], totals[1], totals[2]


def _pieces(call: Call, dtype: torch.dtype) -> Iterator[tuple[range, range, Tensor | None]]:
    """Queries, all their keys, and the additive mask if they need one."""
    shape, mask = None, None
    for segment in call.packed_segments():
        if segment.window in (FULL, CAUSAL):
            yield segment.q, segment.k, None
            continue
        # Short tiles waste little on masked corners; below 192 queries the kernel drops to slower blocks.
        size = min(max(segment.pairs // len(segment.q) // 4, 192), 768)
        for q, k in query_tiles(segment, size):
            band = segment.band.shifted(k.start - q.start)
            if shape != (len(q), len(k), band):  # inner tiles of a sliding window share one mask
                shape, hidden = (len(q), len(k), band), hidden_pairs(q, k, segment.band, torch.device("cpu"))
                mask = (
                    None if hidden is None else torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
                )
            yield q, k, mask


def _heads_first(x: Tensor, rows: range) -> Tensor:
    return cut(x, rows).transpose(0, 1)[None]


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
