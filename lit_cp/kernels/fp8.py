"""FP8 for the wire: e4m3 values, and a one-byte power-of-two scale for each token of each head.

A floating-point format gains only range from a scale, so a power of two is as exact as any other. It also makes
decoded values exact in bf16, and encoding them a second time lossless.
"""

import math

import torch
from torch import Tensor

from lit_cp.kernels.rows import uses_triton

HEADROOM = 7  # a vector's largest value is scaled into [2^7, 2^8), safely under e4m3's 448


def encoded_bytes(shape: tuple[int, ...]) -> int:
    """Padded so that whatever follows in a message stays aligned for vector loads."""
    return -(-math.prod(shape[:-1]) * (shape[-1] + 1) // 16) * 16


def encode(x: Tensor, message: Tensor) -> None:
    """Write `[..., tokens, heads, head_dim]`, with any strides, into `encoded_bytes` bytes."""
    values, exponents = fields(message, x.shape)
    message[values.numel() + exponents.numel() :].zero_()
    if _has_fp8_hardware(x):
        from lit_cp.kernels import triton_fp8

        triton_fp8.encode(x.flatten(0, -3), values, exponents)
        return
    x = x.float()
    biased = ((x.abs().amax(-1).view(torch.int32) >> 23) & 0xFF).clamp(HEADROOM + 1, 254)
    exponents.copy_(biased)
    values.copy_(x * _power_of_two(254 + HEADROOM - biased))


def decode(message: Tensor, into: Tensor) -> None:
    """Read what `encode` wrote into `into`, which gives the shape and the dtype."""
    values, exponents = fields(message, into.shape)
    if _has_fp8_hardware(into):
        from lit_cp.kernels import triton_fp8

        triton_fp8.decode(values, exponents, into.view(-1, *into.shape[-2:]))
        return
    into.copy_(values.float() * _power_of_two(exponents.int() - HEADROOM))


def fields(message: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The values, and the biased fp32 exponent of each vector's largest value."""
    count = shape.numel()
    exponents = message[count : count + shape[:-1].numel()]
    return message[:count].view(torch.float8_e4m3fn).view(shape), exponents.view(shape[:-1])


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32).unsqueeze(-1)


def _has_fp8_hardware(x: Tensor) -> bool:
    return uses_triton(x) and torch.cuda.get_device_capability(x.device) >= (8, 9)
