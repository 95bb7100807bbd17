"""The ways to lower the precision of fp32 products, and an emulation of their effect for CPUs that ignore them."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.backends import cuda, cudnn, mkldnn

WAYS = {
    "default": lambda: None,
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "allow_tf32": partial(setattr, cuda.matmul, "allow_tf32", True),
    "everything tf32": partial(setattr, torch.backends, "fp32_precision", "tf32"),
    "all of cuda tf32": partial(setattr, cudnn, "fp32_precision", "tf32"),
    "cuda matmul tf32": partial(setattr, cuda.matmul, "fp32_precision", "tf32"),
    "onednn matmul bf16": partial(setattr, mkldnn.matmul, "fp32_precision", "bf16"),
}


@contextmanager
def lowered(way):
    """Leaves torch's defaults behind."""
    try:
        WAYS[way]()
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for setting in (torch.backends, cudnn, cuda.matmul, mkldnn.matmul):
            setting.fp32_precision = "none"


def is_lowered():
    return bool({cuda.matmul.fp32_precision, mkldnn.matmul.fp32_precision} & {"tf32", "bf16"})


@contextmanager
def rounding_products():
    """While a setting allows it, `mm` and `bmm` round fp32 factors to bf16, on every thread and in both passes."""

    def product(operator, a, b):
        if a.dtype == torch.float32 and is_lowered():
            a, b = a.bfloat16().float(), b.bfloat16().float()
        return operator.out(a, b, out=a.new_empty(*a.shape[:-1], b.shape[-1]))

    library = torch.library.Library("aten", "IMPL")
    try:
        for name in ("mm", "bmm"):
            library.impl(name, partial(product, getattr(torch.ops.aten, name)), "CPU")
        yield
    finally:
        library._destroy()
