# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001
"""`rows.merge` in one pass: gather, log-sum-exp, blend and scatter."""

import triton
import triton.language as tl
from torch import Tensor

from lit_cp.kernels.triton_blocks import block_of_vectors, launch_shape


@triton.jit
def merge_kernel(
    out, lse, rows, part_out, part_lse, vectors, heads,
    token_stride, head_stride, dim_stride, lse_token_stride, lse_head_stride,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    vector, token, head, dim, inside = block_of_vectors(vectors, heads, DIM, BLOCK_DIM, BLOCK)
    live = vector < vectors
    target = tl.load(rows + token, mask=live, other=0) * heads + head
    old = tl.load(lse + target, mask=live, other=0.0)
    new = tl.load(part_lse + token * lse_token_stride + head * lse_head_stride, mask=live, other=0.0)
    largest = tl.maximum(old, new)
    old_weight, new_weight = tl.exp(old - largest), tl.exp(new - largest)
    total = old_weight + new_weight

    source = part_out + (token * token_stride + head * head_stride)[:, None] + dim * dim_stride
    destination = out + target[:, None] * DIM + dim
    merged = tl.load(destination, mask=inside) * (old_weight / total)[:, None]
    merged += tl.load(source, mask=inside).to(tl.float32) * (new_weight / total)[:, None]
    tl.store(destination, merged, mask=inside)
    tl.debug_barrier()  # several threads read each lse, and none may see the new one
    tl.store(lse + target, largest + tl.log(total), mask=live)


def merge(out: Tensor, lse: Tensor, rows: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    """`out` and `lse` are contiguous fp32; `rows` names a different row for each token of the part."""
    grid, sizes = launch_shape(part_out)
    merge_kernel[grid](
        out, lse, rows, part_out, part_lse, part_lse.numel(), out.shape[1],
        *part_out.stride(), *part_lse.stride(), **sizes,
    )  # fmt: skip
