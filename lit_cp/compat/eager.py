"""Keep the host's bookkeeping out of torch.compile, without importing the compiler."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def eager(fn: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, which would load the compiler and Triton as soon as lit_cp is imported."""
    disabled: list[Callable[P, T]] = []

    @wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" not in sys.modules:  # then nothing can be tracing
            return fn(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(fn))
        return disabled[0](*args, **kwargs)

    return call
