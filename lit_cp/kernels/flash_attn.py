"""The flash-attn packages, versions 2, 3 and 4. They compute alike and name their arguments differently."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lit_cp.kernels.base import FusedKernel, Gradients, Kind, Softmax, is_half_on_cuda
from lit_cp.kernels.torch_flash import varlen_bounds
from lit_cp.plan.schedule import Call
from lit_cp.plan.segments import CAUSAL


@dataclass(frozen=True)
class FlashAttnKernel(FusedKernel):
    """One flash-attn version, described by its module, its functions and its arguments' names.

    It calls the package's private forward and backward, since the public function's backward takes no lse but its own.
    """

    name: str
    module: str
    functions: tuple[str, str]  # forward, backward
    recent_name: str  # early releases, which take other arguments or mishandle softcap, lack this attribute
    generations: range
    takes_heads: Callable[[Kind], bool] = lambda kind: kind.widest <= 256
    no_window: int | None = -1
    lse_argument: str = "softmax_lse"
    backward_causal_argument: str = "causal"
    forward_extras: tuple[tuple[str, Any], ...] = ()
    backward_extras: tuple[tuple[str, Any], ...] = ()
    leaving_room: tuple[tuple[str, Any], ...] = ()  # for NCCL, beside a kernel that would hold every SM to its end

    def supports(self, kind: Kind) -> bool:
        return self.would_support(kind) and self._is_installed()

    def would_support(self, kind: Kind) -> bool:
        """Whether it could compute this kind of call, if it were installed."""
        return is_half_on_cuda(kind, self.generations) and not kind.dropout and self.takes_heads(kind)

    def beside_traffic(self) -> "FlashAttnKernel":
        forward, backward = self.forward_extras + self.leaving_room, self.backward_extras + self.leaving_room
        return replace(self, forward_extras=forward, backward_extras=backward) if self.leaving_room else self

    def _is_installed(self) -> bool:
        try:
            attrgetter(self.recent_name)(_installed(self.module))
        except AttributeError:
            return False
        return True

    def fused_forward(self, call: Call, softmax: Softmax, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = qkv
        keywords = self._keywords(call, softmax, q.device) | dict(self.forward_extras)
        forward = getattr(_installed(self.module), self.functions[0])
        out, lse = forward(q=q, k=k, v=v, causal=call.window == CAUSAL, **keywords)[:2]
        return out, lse.T

    def fused_backward(self, call: Call, softmax: Softmax, *tensors: Tensor) -> Gradients:
        dout, q, k, v, out, lse = tensors
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        keywords = self._keywords(call, softmax, q.device) | dict(self.backward_extras)
        keywords |= {self.lse_argument: lse.T.contiguous(), self.backward_causal_argument: call.window == CAUSAL}
        backward = getattr(_installed(self.module), self.functions[1])
        backward(dout=dout, q=q, k=k, v=v, out=out, dq=dq, dk=dk, dv=dv, **keywords)
        return dq, dk, dv

    def _keywords(self, call: Call, softmax: Softmax, device: torch.device) -> dict[str, Any]:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        left, right = (None, None) if call.window == CAUSAL else call.window
        return dict(zip(names, varlen_bounds(call, device))) | {
            "softmax_scale": softmax.scale,
            "softcap": softmax.softcap or 0.0,
            "window_size_left": self.no_window if left is None else left,
            "window_size_right": self.no_window if right is None else right,
        }


@cache
def _installed(module: str) -> ModuleType | None:
    try:
        return import_module(module)
    except Exception:  # a build for another torch or CUTLASS fails in many ways
        return None


def _version_4_takes(kind: Kind) -> bool:
    on_hopper = torch.cuda.get_device_capability(kind.device)[0] == 9
    return kind.widest <= (256 if on_hopper else 128) or kind.widest == 256


FLASH_ATTN_2 = FlashAttnKernel(
    "flash-attn-2",
    "flash_attn.flash_attn_interface",
    ("_flash_attn_varlen_forward", "_flash_attn_varlen_backward"),
    recent_name="_flash_attn_varlen_backward_fake",
    generations=range(8, 99),
    forward_extras=(("dropout_p", 0.0),),
    backward_extras=(("dropout_p", 0.0), ("alibi_slopes", None), ("deterministic", False)),
)
FLASH_ATTN_3 = FlashAttnKernel(
    "flash-attn-3",
    "flash_attn_interface",
    ("_flash_attn_forward", "_flash_attn_backward"),
    recent_name="_flash_attn_backward_fake",
    generations=range(9, 10),
    leaving_room=(("sm_margin", 8),),
    backward_causal_argument="is_causal",
)
FLASH_ATTN_4 = FlashAttnKernel(
    "flash-attn-4",
    "flash_attn.cute.interface",
    ("_flash_attn_fwd", "_flash_attn_bwd"),
    recent_name="utils.create_softcap_scoremod_bwd",
    generations=range(9, 12),
    takes_heads=_version_4_takes,
    no_window=None,
    lse_argument="lse",
    forward_extras=(("return_lse", True),),
)
