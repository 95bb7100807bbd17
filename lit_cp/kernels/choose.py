"""The one place that decides which kernel computes a call."""

import warnings
from functools import cache

import torch
from torch import Tensor

from lit_cp.kernels.base import Kernel, Softmax
from lit_cp.kernels.cpu import CpuKernel
from lit_cp.kernels.cudnn import CudnnKernel
from lit_cp.kernels.flash_attn import FLASH_ATTN_2, FLASH_ATTN_3, FLASH_ATTN_4
from lit_cp.kernels.tiled import TiledKernel
from lit_cp.kernels.torch_flash import TorchFlashKernel
from lit_cp.plan.schedule import Call

# Fastest first. Version 3 runs on Hopper alone, where it is the mature one.
KERNELS: tuple[Kernel, ...] = (
    FLASH_ATTN_3, FLASH_ATTN_4, CudnnKernel(), FLASH_ATTN_2, TorchFlashKernel(), CpuKernel(), TiledKernel(),
)  # fmt: skip


def require_kernel_name(name: str) -> None:
    names = ["auto", *(kernel.name for kernel in KERNELS)]
    if name not in names:
        raise ValueError(f"kernel={name!r} is not known. Use one of {names}.")


def candidates(name: str, device: torch.device, dtype: torch.dtype, head_dim: int, softmax: Softmax) -> list[Kernel]:
    """The kernels that support these options, best first. Depends on nothing that differs between ranks."""
    able = [kernel for kernel in KERNELS if kernel.supports(device, dtype, head_dim, softmax)]
    if name == "auto":
        if len(able) == 1:
            _warn_once(_faster_way(device, dtype, head_dim, softmax))
        return able
    chosen = [kernel for kernel in able if kernel.name == name]
    if not chosen:
        raise ValueError(
            f"kernel={name!r} is not installed, or cannot compute {dtype} heads of {head_dim} on {device.type} with "
            f"softcap={softmax.softcap} and dropout_p={softmax.dropout_p}. Use 'auto' or one of "
            f"{[kernel.name for kernel in able]}."
        )
    return [CudnnKernel(break_even=0) if name == "cudnn" else chosen[0], *able]


def choose(kernels: list[Kernel], call: Call, q: Tensor) -> Kernel:
    return next(kernel for kernel in kernels if kernel.suits(call, q))


def _faster_way(device: torch.device, dtype: torch.dtype, head_dim: int, softmax: Softmax) -> str:
    if device.type != "cuda":
        return "The fused CPU kernel has no softcap and no dropout; a GPU, or leaving them out, is faster."
    if dtype not in (torch.float16, torch.bfloat16):
        return f"Fused GPU kernels take no {dtype}; precision='bf16-mixed' is faster."
    if softmax.softcap is not None:
        return "Softcap is faster with flash-attn installed, and without dropout."
    return f"Fused GPU kernels need an Ampere card or later, and take smaller heads than {head_dim} on some."


@cache
def _warn_once(advice: str) -> None:
    warnings.warn(
        f"lit_cp is using its tiled PyTorch attention kernel, which is exact but slow. {advice}", stacklevel=2
    )
