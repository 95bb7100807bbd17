"""How Python stands in for a CUDA kernel, and the small operators whose CPU kernels cannot."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from simulator import native

aten = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


@contextmanager
def launch(name: str, written: Sequence[Tensor], read: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Count one launch on the current stream, and give CPU views of `written` and then of `read` to compute with.

    The block is the kernel's inside, so autograd, autocast and the program's modes see nothing of it.
    """
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
    ):
        yield torch.ops.simulator.launch(name, list(written), list(read))


def computes_values() -> bool:
    return bool(native.state().computes_values)


def require(condition: object, message: str) -> None:
    """Refuse what the real kernel refuses, or would silently get wrong."""
    if not condition:
        raise RuntimeError(message)


def install() -> None:
    aten.impl("native_dropout", _dropout, "CUDA")
    aten.impl("addmm.dtype_out", _addmm_into_fp32, "CUDA")
    aten.impl("histc", _histc, "CUDA")


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel would draw from the CPU's generator."""
    p = 0.0 if train is False else p
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * kept).mul_(1 / (1 - p) if p < 1 else 0.0), kept


def _addmm_into_fp32(
    total: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, beta: float = 1, alpha: float = 1, out: Tensor
) -> Tensor:
    """Only CUDA multiplies 16-bit matrices into an fp32 result."""
    require(a.dtype == b.dtype, "addmm: mat1 and mat2 must have the same dtype")
    require(out.dtype == total.dtype == dtype == torch.float32, "addmm: self, out and out_dtype must be fp32")
    with launch("addmm", [out], [total, a, b]) as (result, total, a, b):
        if computes_values():
            result.copy_(torch.addmm(total, a.float(), b.float(), beta=beta, alpha=alpha))
    return out


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Only CUDA takes integers."""
    counts = x.new_empty(bins)
    with launch("histc", [counts], [x]) as (result, values):
        result.copy_(values.double().histc(bins, min, max))
    return counts
