"""What an attention kernel must do. Tensors are `[tokens, heads, head_dim]`; `lse` is `[tokens, heads]`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.plan.schedule import Call

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Softmax:
    """How scores become weights. The same `seed` gives the same dropout mask in both passes."""

    scale: float
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: int = 0


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Kernel(ABC):
    """Computes one call. Backward takes the output and lse of the whole softmax, of which the call is a part."""

    name: str

    @abstractmethod
    def supports(self, device: torch.device, dtype: torch.dtype, head_dim: int, softmax: Softmax) -> bool: ...

    def suits(self, call: Call, q: Tensor) -> bool:
        """Whether to use this kernel for a call whose options it supports. `q` has all the rank's rows."""
        return True

    def pieces(self, call: Call, q: Tensor) -> Iterable[Call]:
        """The calls that `forward` and `backward` are given in this one's place. Their results are merged."""
        return (call,)

    @abstractmethod
    def forward(self, call: Call, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(
        self, call: Call, softmax: Softmax, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients: ...


class FusedKernel(Kernel):
    """A kernel that wants one head size, a multiple of `multiple`, and unit stride. Zero padding changes no score."""

    multiple = 8

    def forward(self, call: Call, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self.fused_forward(call, softmax, *self._padded(q, k, v))
        return _unpadded(out, v), lse

    def backward(
        self, call: Call, softmax: Softmax, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        dq, dk, dv = self.fused_backward(call, softmax, *self._padded(dout, q, k, v, out), lse)
        return _unpadded(dq, q), _unpadded(dk, k), _unpadded(dv, v)

    @abstractmethod
    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        """`tensors` are dout, q, k, v, out and lse."""

    def _padded(self, *tensors: Tensor) -> list[Tensor]:
        size = -(-max(x.shape[-1] for x in tensors) // self.multiple) * self.multiple

        def fit(x: Tensor) -> Tensor:
            if x.shape[-1] != size:
                x = F.pad(x, (0, size - x.shape[-1]))
            *outer, inner = x.stride()
            aligned = inner == 1 and math.gcd(*outer, x.storage_offset()) % self.multiple == 0
            return x if aligned else x.clone(memory_format=torch.contiguous_format)

        return [fit(x) for x in tensors]


def _unpadded(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[-1] == like.shape[-1] else x[..., : like.shape[-1]]


def is_half_on_cuda(device: torch.device, dtype: torch.dtype, generations: range = range(8, 99)) -> bool:
    """Whether these are 16-bit tensors on a GPU of one of the given compute-capability generations."""
    half = dtype in (torch.float16, torch.bfloat16)
    return half and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in generations
