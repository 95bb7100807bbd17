"""cuDNN's kernel: faster than torch's flash kernel from Hopper on, but slow to set up for each new shape."""

from functools import lru_cache

import torch
from torch import Tensor

from lit_cp.kernels.base import FusedKernel, Gradients, Softmax, is_half_on_cuda
from lit_cp.plan.mask import CAUSAL, FULL
from lit_cp.plan.schedule import Call

# A shape moves to cuDNN once it has lost about one set-up's time (0.3 s) to the slower kernel: at published H100
# rates, 370 against 595 TFLOP/s, that is this many operations. A shape that never repeats never pays for set-up.
BREAK_EVEN_FLOPS = 3e14


@lru_cache(maxsize=256)
def _flops_spent(*shape: object) -> list[float]:
    return [0.0]


class CudnnKernel(FusedKernel):
    name = "cudnn"

    def __init__(self, break_even: float = BREAK_EVEN_FLOPS) -> None:
        self.break_even = break_even

    def supports(self, device: torch.device, dtype: torch.dtype, head_dim: int, softmax: Softmax) -> bool:
        plain = softmax.softcap is None and not softmax.dropout_p
        built_in = is_half_on_cuda(device, dtype, range(9, 11)) and torch.backends.cuda.cudnn_sdp_enabled()
        return plain and built_in and head_dim <= 128

    def suits(self, call: Call, q: Tensor) -> bool:
        if len(call.q.runs) > 1 or call.window not in (FULL, CAUSAL) or min(len(call.q), len(call.k)) < 64:
            return False
        spent = _flops_spent(len(call.q), len(call.k), q.shape[1:], call.window)
        spent[0] += 4 * next(call.packed_segments()).pairs * q.shape[1] * q.shape[2]
        return spent[0] >= self.break_even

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


def _heads_first(x: Tensor) -> Tensor:
    """torch caches cuDNN's graphs by the shapes and strides of q, k and v alone, so all tensors get one layout."""
    return x.contiguous()[None].transpose(1, 2)
