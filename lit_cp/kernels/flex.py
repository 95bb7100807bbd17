"""FlexAttention, for softcap and for heads that are too wide for the flash kernels."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from lit_cp import private
from lit_cp.kernels import rows
from lit_cp.kernels.base import FusedKernel, Gradients, Kind, Share, Softmax, is_half_on_cuda
from lit_cp.plan.schedule import Call, calls_of
from lit_cp.plan.segments import Segment, cover

BACKEND = "inductor"
BLOCK = 128
LARGEST = 256 * BLOCK  # queries or keys in a launch, since a block mask grows with their product
_OPTIONS = {"BACKEND": "TRITON", "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": False, "WRITE_DQ": True}
_OPTIONS |= dict.fromkeys(("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS"), False)


class FlexKernel(FusedKernel):
    """It calls the two operators behind `flex_attention`, whose own backward takes no lse but its own."""

    name = "flex"
    multiple = 16

    def supports(self, kind: Kind) -> bool:
        return is_half_on_cuda(kind) and not kind.dropout and rows.has_triton()

    def is_worth_trying(self, kind: Kind) -> bool:
        return kind.softcap or kind.widest > 128  # it takes many seconds to compile

    def divide(self, call: Call, q: Tensor) -> Share:
        return Share(_launches(call))

    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = _run(_forward, call, softmax, qkv)
        return _tokens_first(out, len(call.q)), _tokens_first(lse, len(call.q)) * math.log(2)

    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        dout, q, k, v, out, lse = tensors
        dq, dk, dv = _run(_backward, call, softmax, (q, k, v, out, lse / math.log(2), dout))
        return _tokens_first(dq, len(q)), _tokens_first(dk, len(k)), _tokens_first(dv, len(v))


def _forward(tensors: list[Tensor], mask: BlockMask, scale: float, softcap: float | None) -> Any:
    return private.flex_forward(*tensors, partial(_capped, softcap), mask.as_tuple(), scale, _OPTIONS)[:2]


def _backward(tensors: list[Tensor], mask: BlockMask, scale: float, softcap: float | None) -> Any:
    no_dlse, capped = torch.zeros_like(tensors[4]), partial(_capped, softcap)
    return private.flex_backward(*tensors, no_dlse, capped, None, mask.as_tuple(), scale, _OPTIONS, (), ())[:3]


def _capped(softcap: float | None, score: Tensor, *place: Tensor) -> Tensor:
    return score * 1 if softcap is None else softcap * torch.tanh(score / softcap)


@cache
def _compiled(fn: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(fn, fullgraph=True, dynamic=True, backend=backend)


@torch.inference_mode(False)  # it brings back autograd, which an operator runs without, to derive softcap's gradient
def _run(fn: Callable[..., Any], call: Call, softmax: Softmax, tensors: tuple[Tensor, ...]) -> Any:
    padded = [F.pad(x.detach(), (*[0, 0] * (x.ndim - 1), 0, _padded(len(x)) - len(x))) for x in tensors]
    inputs = [x.transpose(0, 1).contiguous()[None].detach() for x in padded]
    for x in inputs:
        private.keep_static(x, [1, 3][: x.ndim - 2])  # the heads and their size
    with private.compile_settings():
        return _compiled(fn, BACKEND)(inputs, block_mask(call, tensors[0].device), softmax.scale, softmax.softcap)


def _padded(tokens: int) -> int:
    """Whole blocks, and at least two: torch compiles anew for a size of 1."""
    return max(-(-tokens // BLOCK), 2) * BLOCK


def _tokens_first(x: Tensor, tokens: int) -> Tensor:
    return x[0, :, :tokens].transpose(0, 1)


@lru_cache(maxsize=32)
def _launches(call: Call) -> list[Call]:
    if max(len(call.q), len(call.k)) <= LARGEST:
        return [call]
    batches: list[list[Segment]] = [[]]
    size = 0
    for segment in call.segments():
        for q, k in ((q, k) for q in _cut(segment.q) for k in _cut(segment.k)):
            for part in cover(q, k, segment.band):
                if (size := size + max(len(part.q), len(part.k))) > LARGEST:
                    batches.append([])
                    size = max(len(part.q), len(part.k))
                batches[-1].append(part)
    return [launch for batch in batches for launch in calls_of(batch)]


def _cut(run: range) -> list[range]:
    return [run[start : start + LARGEST] for start in range(0, len(run), LARGEST)]


@lru_cache(maxsize=256)
def block_mask(call: Call, device: torch.device) -> BlockMask:
    """Each query sees one run of keys, and padding sees none. It is made on the host, so that nothing waits."""
    first, stop = np.zeros((2, _padded(len(call.q))), dtype=np.int32)
    for segment in call.packed_segments():
        queries, (nearest, farthest) = np.arange(segment.q.start, segment.q.stop), segment.band
        first[queries] = np.maximum(queries - farthest, segment.k.start)
        stop[queries] = np.minimum(queries - nearest + 1, segment.k.stop)
    starts = np.arange(0, _padded(len(call.k)), BLOCK)
    firsts, stops = (x.reshape(-1, BLOCK, 1) for x in (first, stop))
    full = (firsts.max(1) <= starts) & (starts + BLOCK <= stops.min(1))
    some = (np.where(stops > 0, firsts, len(call.k)).min(1) < starts + BLOCK) & (starts < stops.max(1))

    def upload(x: np.ndarray) -> Tensor:
        return rows.upload(torch.from_numpy(np.ascontiguousarray(x, dtype=np.int32)), device)

    lists = {}
    for prefix, blocks in (("", some & ~full), ("full_", full)):
        for side, table in (("kv", blocks), ("q", blocks.T)):
            lists[f"{prefix}{side}_num_blocks"] = upload(table.sum(1)[None, None])
            lists[f"{prefix}{side}_indices"] = upload(np.argsort(~table, axis=1, kind="stable")[None, None])
    first_key, stop_key = upload(first), upload(stop)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first_key[query]) & (key < stop_key[query])

    return BlockMask(seq_lengths=(len(first), len(starts) * BLOCK), BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees, **lists)
