# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201
"""How the Triton kernels walk `[tokens, heads, head_dim]`: each program takes a block of whole head vectors."""

import triton
import triton.language as tl
from torch import Tensor

ELEMENTS_PER_PROGRAM = 4096


def launch_shape(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """The grid, and the kernel's size arguments."""
    block_dim = triton.next_power_of_2(x.shape[2])
    block = max(ELEMENTS_PER_PROGRAM // block_dim, 1)
    return (triton.cdiv(x.shape[0] * x.shape[1], block),), {"DIM": x.shape[2], "BLOCK_DIM": block_dim, "BLOCK": block}


@triton.jit
def block_of_vectors(vectors, heads, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Indices are 64-bit, since a long sequence has more than 2^31 elements."""
    vector = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (vector < vectors)[:, None] & (dim < DIM)
    return vector.to(tl.int64), (vector // heads).to(tl.int64), (vector % heads).to(tl.int64), dim, inside
