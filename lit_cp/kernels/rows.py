"""Read and update the rows that a plan names, with as few launches for many runs as for one."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lit_cp.plan.schedule import Rows

_uploaded: WeakKeyDictionary[Rows, dict[tuple[str, torch.device], Tensor]] = WeakKeyDictionary()  # lives with the plan


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without waiting for the work that is queued there."""
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


def index(rows: Rows, device: torch.device) -> Tensor:
    """The row numbers."""
    known = _uploaded.setdefault(rows, {})
    if ("index", device) not in known:
        offsets = np.array(rows.offsets)
        shifts = np.array([run.start for run in rows.runs], dtype=np.int64) - offsets[:-1]
        with torch.inference_mode(False):  # a plan made in validation may be used in training
            numbers = torch.from_numpy(np.arange(len(rows)) + np.repeat(shifts, np.diff(offsets)))
            known["index", device] = upload(numbers, device)
    return known["index", device]


def cu_seqlens(rows: Rows, device: torch.device) -> Tensor:
    """The runs' bounds once they are packed, as variable-length kernels take them."""
    known = _uploaded.setdefault(rows, {})
    if ("bounds", device) not in known:
        known["bounds", device] = upload(torch.tensor(rows.offsets, dtype=torch.int32, device="cpu"), device)
    return known["bounds", device]


def take(x: Tensor, rows: Rows, dim: int = 0) -> Tensor:
    """A view where the runs adjoin, and a copy otherwise."""
    if rows.as_slice is not None:
        return x.narrow(dim, rows.as_slice.start, len(rows))
    return x.index_select(dim, index(rows, x.device))


def add(total: Tensor, rows: Rows, part: Tensor) -> None:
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
