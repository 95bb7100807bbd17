"""Read and update the rows that a plan names, with as few launches for many runs as for one.

Runs that adjoin are a view. Others need an index tensor on the device, which is uploaded once and kept for as long
as its `Rows` lives, so that all layers and both passes reuse it.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lit_cp.compat.eager import eager
from lit_cp.plan.schedule import Rows

_uploaded: WeakKeyDictionary[Rows, dict[tuple[object, torch.device], Tensor]] = WeakKeyDictionary()  # lives with a plan


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without waiting for the work that is queued there."""
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host in one transfer, since each transfer waits for all the work that is queued."""
    remote = list(dict.fromkeys(x for x in tensors if x.device.type != "cpu"))
    if len(remote) < 2:
        copies = {x: x.cpu() for x in remote}
    else:
        remote.sort(key=lambda x: -x.element_size())  # so that each starts at a multiple of its element size
        starts = list(accumulate((x.nbytes for x in remote), initial=0))

        def parts_of(packed: Tensor) -> list[Tensor]:
            return [packed[at : at + x.nbytes].view(x.dtype).view(x.shape) for x, at in zip(remote, starts)]

        packed = torch.empty(starts[-1], dtype=torch.uint8, device=remote[0].device)
        for part, x in zip(parts_of(packed), remote):
            part.copy_(x.detach())
        copies = dict(zip(remote, parts_of(packed.cpu())))
    return [copies[x] if x in copies else x.cpu() for x in tensors]


def index(rows: Rows, device: torch.device) -> Tensor:
    """The row numbers as an int64 tensor on `device`. It is cached, so do not write to it."""

    def numbers() -> Tensor:
        offsets = np.array(rows.offsets)
        shifts = np.array([run.start for run in rows.runs], dtype=np.int64) - offsets[:-1]
        return torch.from_numpy(np.arange(len(rows)) + np.repeat(shifts, np.diff(offsets)))

    return _uploaded_once(rows, "index", device, numbers)


def cu_seqlens(rows: Rows, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """The runs' bounds once they are packed, as variable-length kernels take them.

    It is the same tensor each time. flash-linear-attention depends on that: it keeps what it has derived from the
    bounds by their tensor's identity, and waits for the device to derive it again.
    """
    return _uploaded_once(
        rows, ("bounds", dtype), device, lambda: torch.tensor(rows.offsets, dtype=dtype, device="cpu")
    )


def seq_idx(rows: Rows, device: torch.device) -> Tensor:
    """`[1, rows]`: the number of each row's run once they are packed, as Mamba-2's kernels take it."""

    def numbers() -> Tensor:
        return torch.from_numpy(np.repeat(np.arange(len(rows.runs), dtype=np.int32), np.diff(rows.offsets))[None])

    return _uploaded_once(rows, "runs", device, numbers)


@eager
def _uploaded_once(rows: Rows, what: object, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
    known = _uploaded.setdefault(rows, {})
    if (what, device) not in known:
        with torch.inference_mode(False):  # a plan made in validation may be used in training
            known[what, device] = upload(make(), device)
    return known[what, device]


def take(x: Tensor, rows: Rows, dim: int = 0) -> Tensor:
    """Select rows along `dim`: a view where the runs adjoin, and a copy otherwise."""
    if rows.as_slice is not None:
        return x.narrow(dim, rows.as_slice.start, len(rows))
    return x.index_select(dim, index(rows, x.device))


def add(total: Tensor, rows: Rows, part: Tensor) -> None:
    """Add `part` to these rows of `total`, in place. A row may be named more than once."""
    if rows.as_slice is not None:
        total[rows.as_slice].add_(part)
    else:
        total.index_add_(0, index(rows, total.device), part.to(total.dtype))


def merge(out: Tensor, lse: Tensor, rows: Rows, part_out: Tensor, part_lse: Tensor) -> None:
    """Fold attention over further keys into `out` and `lse`. Rows that have seen no key hold 0 and -inf."""
    if uses_triton(out):
        from lit_cp.kernels import triton_merge

        triton_merge.merge(out, lse, index(rows, out.device), part_out, part_lse)
        return
    merged_lse = torch.logaddexp(take(lse, rows), part_lse)
    merged = take(out, rows).lerp_(part_out.to(out.dtype), (part_lse - merged_lse).exp_().unsqueeze(-1))
    if rows.as_slice is not None:
        lse[rows.as_slice] = merged_lse
    else:
        lse.index_copy_(0, index(rows, out.device), merged_lse)
        out.index_copy_(0, index(rows, out.device), merged)


def uses_triton(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float64 and has_triton()


@cache
def has_triton() -> bool:
    """Triton builds its launchers with the system's C compiler."""
    return find_spec("triton") is not None and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
