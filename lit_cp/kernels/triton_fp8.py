# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001
"""`fp8.encode` and `fp8.decode` in one pass each, fused with the change between strided tensor and packed message."""

import triton
import triton.language as tl
from torch import Tensor

from lit_cp.kernels.fp8 import HEADROOM
from lit_cp.kernels.triton_blocks import block_of_vectors, launch_shape


@triton.jit
def encode_kernel(
    x, values, exponents, vectors, heads, token_stride, head_stride, dim_stride,
    HEADROOM: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    vector, token, head, dim, inside = block_of_vectors(vectors, heads, DIM, BLOCK_DIM, BLOCK)
    source = x + (token * token_stride + head * head_stride)[:, None] + dim * dim_stride
    block = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    biased = (tl.max(tl.abs(block), axis=1).to(tl.int32, bitcast=True) >> 23) & 0xFF
    biased = tl.minimum(tl.maximum(biased, HEADROOM + 1), 254)
    scale = ((254 + HEADROOM - biased) << 23).to(tl.float32, bitcast=True)
    tl.store(values + vector[:, None] * DIM + dim, (block * scale[:, None]).to(tl.float8e4nv), mask=inside)
    tl.store(exponents + vector, biased.to(tl.uint8), mask=vector < vectors)


@triton.jit
def decode_kernel(
    x, values, exponents, vectors, heads, token_stride, head_stride, dim_stride,
    HEADROOM: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    vector, token, head, dim, inside = block_of_vectors(vectors, heads, DIM, BLOCK_DIM, BLOCK)
    block = tl.load(values + vector[:, None] * DIM + dim, mask=inside).to(tl.float32)
    biased = tl.load(exponents + vector, mask=vector < vectors).to(tl.int32)
    scale = ((biased - HEADROOM) << 23).to(tl.float32, bitcast=True)
    target = x + (token * token_stride + head * head_stride)[:, None] + dim * dim_stride
    tl.store(target, (block * scale[:, None]).to(x.dtype.element_ty), mask=inside)


def encode(x: Tensor, values: Tensor, exponents: Tensor) -> None:
    _launch(encode_kernel, x, values, exponents)


def decode(values: Tensor, exponents: Tensor, into: Tensor) -> None:
    _launch(decode_kernel, into, values, exponents)


def _launch(kernel: triton.JITFunction, x: Tensor, values: Tensor, exponents: Tensor) -> None:
    grid, sizes = launch_shape(x)
    kernel[grid](x, values, exponents, exponents.numel(), x.shape[1], *x.stride(), HEADROOM=HEADROOM, **sizes)
