"""The variable-length flash kernel that ships with torch's CUDA builds."""

from typing import Any

import torch
from torch import Tensor

from lit_cp.kernels.base import FusedKernel, Gradients, Kind, Softmax, is_half_on_cuda
from lit_cp.kernels.rows import cu_seqlens
from lit_cp.plan.schedule import Call, Rows
from lit_cp.plan.segments import CAUSAL

_ONE_TOKEN = Call(Rows((range(1),)), Rows((range(1),)), CAUSAL)


def varlen_bounds(call: Call, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    """The query and key bounds, and an upper limit on the run length of each."""
    # Told that no run has more than one query, flash kernels take a decoding path that lays lse out differently.
    return cu_seqlens(call.q, device), cu_seqlens(call.k, device), max(call.q.longest, 2), call.k.longest


class TorchFlashKernel(FusedKernel):
    """torch's FlashAttention-2 operators. It is the only fused kernel here that takes dropout."""

    name = "torch-flash"

    def supports(self, kind: Kind) -> bool:
        return is_half_on_cuda(kind) and not kind.softcap and kind.widest <= (192 if kind.dropout else 256)

    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, _, _ = _forward(call, softmax, *qkv)
        return out, lse.T

    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        dout, q, k, v, out, lse = tensors
        if softmax.dropout_p:  # the kernel's RNG state depends on the seed alone, so one token recovers it
            _, _, rng_state, unused = _forward(_ONE_TOKEN, softmax, q[:1], k[:1], v[:1])
        else:
            rng_state, unused = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        return torch.ops.aten._flash_attention_backward(
            dout, q, k, v, out, lse.T.contiguous(), *varlen_bounds(call, q.device),
            softmax.dropout_p, call.window == CAUSAL, rng_state, unused, **_keywords(call, softmax),
        )  # fmt: skip


def _forward(call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, ...]:
    """Run the forward operator. It takes no seed, so for dropout the default generator is seeded and then restored."""
    device = qkv[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(softmax.dropout_p)):
        if softmax.dropout_p:
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(softmax.seed)
        return torch.ops.aten._flash_attention_forward(
            *qkv, *varlen_bounds(call, device), softmax.dropout_p, call.window == CAUSAL, False,
            **_keywords(call, softmax),
        )[:4]  # fmt: skip


def _keywords(call: Call, softmax: Softmax) -> dict[str, Any]:
    left, right = (None, None) if call.window == CAUSAL else call.window
    return {"scale": softmax.scale, "window_size_left": left, "window_size_right": right}
