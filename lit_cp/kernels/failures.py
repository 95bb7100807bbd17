"""Tell a fast path's own failure, after which slower code takes over, from a lack of memory, which must surface."""

import torch


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise the out-of-memory error that `error` is, or that it wraps, as torch.compile's errors do."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause
        cause = getattr(cause, "inner_exception", None) or cause.__cause__
