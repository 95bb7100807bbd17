"""cuDNN's kernel: faster than torch's flash kernel from Hopper on, but slow to set up for each new shape."""

from functools import lru_cache

import torch
from torch import Tensor

from lit_cp.kernels.base import FusedKernel, Gradients, Kind, Share, Softmax, is_half_on_cuda
from lit_cp.plan.schedule import Call, calls_of
from lit_cp.plan.segments import CAUSAL, FULL, Segment, cover

SIDES = (65536, 16384, 4096)  # of the tiles that it computes: nine unmasked shapes, and three causal ones


class CudnnKernel(FusedKernel):
    """It takes the tiles that fit into long documents, and leaves their edges and all else to the next kernel."""

    name = "cudnn"
    takes_any_call = False

    def supports(self, kind: Kind) -> bool:
        built_in = torch.version.hip is None and torch.backends.cuda.cudnn_sdp_enabled()
        plain = not kind.softcap and not kind.dropout and kind.widest <= 128
        return plain and built_in and is_half_on_cuda(kind, range(9, 11))

    def divide(self, call: Call, q: Tensor) -> Share:
        return _divide(call, SIDES) if call.window in (FULL, CAUSAL) else Share((), [call])

    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_heads_first, qkv), None, True, 0.0, call.window == CAUSAL, False, scale=softmax.scale
        )[:2]
        return out[0].transpose(0, 1), lse.reshape(out.shape[1:3]).T

    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        *inputs, lse = tensors
        aligned_lse = lse.T.clone(memory_format=torch.contiguous_format)[None, :, :, None]
        no_seed = lse.new_empty((), dtype=torch.int64)
        gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_heads_first, inputs), aligned_lse, no_seed, no_seed, None, None, None,
            len(call.q), len(call.k), 0.0, call.window == CAUSAL, scale=softmax.scale,
        )  # fmt: skip
        dq, dk, dv = (x[0].transpose(0, 1) for x in gradients)
        return dq, dk, dv


@lru_cache(maxsize=32)  # every layer and both passes ask for the same ones
def _divide(call: Call, sides: tuple[int, ...]) -> Share:
    tiles: list[Segment] = []
    left: list[Segment] = []
    for segment in call.segments():
        q, k, band = segment.q, segment.k, segment.band
        if min(len(q), len(k)) < 2 * sides[-1]:
            left.append(segment)
            continue
        q_runs, k_runs = _runs(q, sides), _runs(k, sides)
        tiles += (tile for queries in q_runs for keys in k_runs for tile in cover(queries, keys, band))
        left += cover(range(q_runs[-1].stop, q.stop), k, band)
        left += cover(range(q.start, q_runs[-1].stop), range(k_runs[-1].stop, k.stop), band)
    return Share([Call.of(tile) for tile in tiles], calls_of(left) if tiles else [call])


def _runs(rows: range, sides: tuple[int, ...]) -> list[range]:
    runs = []
    for side in sides:
        while len(rows) >= side:
            runs.append(rows[:side])
            rows = rows[side:]
    return runs


def _heads_first(x: Tensor) -> Tensor:
    """torch caches cuDNN's graphs by the shapes and strides of q, k and v alone, so all tensors get one layout."""
    return x.contiguous()[None].transpose(1, 2)
