"""The delta rules and Mamba-2 over sharded documents, around a kernel for one device.

Both are linear in the state that enters a run. So every run starts from zeros at once, the states are chained, and
what the entering state adds to each token's output is added afterwards. Tensors are `[1, tokens, heads, ...]`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.context.chain import chain_states
from lit_cp.context.halo import at_least_one_token
from lit_cp.context.layout import Layout
from lit_cp.kernels import rows
from lit_cp.kernels.base import accumulation_dtype
from lit_cp.kernels.scans import Scan
from lit_cp.plan.schedule import Rows

_ONE_TOKEN = Rows((range(1),))  # what a kernel is given on a rank that has no run for it


def delta_scan(kernel: Scan, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, layout: Layout) -> Tensor:
    """Run a delta rule over this rank's tokens, with each document's state carried across ranks.

    A cut run gets zero columns beside its values, and the state `[0 | I]`. In those columns the unchanged kernel then
    makes the run's transition, and how each token reads the state.
    """
    if not any(layout.cut_runs_by_rank):
        return _over(_rows(layout, "all"), kernel, (q, k, v, g, beta))[0]
    heads, values, keys, cut = v.shape[2], v.shape[3], k.shape[3], layout.cut_runs
    cut_rows = _rows(layout, "cut")
    q_cut, k_cut, v_cut, *gates = (rows.take(x, cut_rows, 1) for x in (q, k, v, g, beta))
    identity = F.pad(torch.eye(keys, dtype=torch.float32, device=v.device), (values, 0))
    initial = identity.repeat(max(len(cut), 1), heads, 1, 1)
    wide, finals = _launch(kernel, (q_cut, k_cut, F.pad(v_cut, (0, keys)), *gates), cut_rows, initial)
    assert finals is not None
    entering = chain_states(*finals[: len(cut)].split([values, keys], -1), layout)

    parts = {}
    with torch.autocast(v.device.type, enabled=False):
        for run, both, state in zip(cut, wide.split([len(run.rows) for run in cut] or [0], 1), entering):
            out, reading = both.split([values, keys], -1)
            added = torch.einsum("bthk,hkv->bthv", reading.to(state.dtype), state) if run.continues else 0
            parts[run.rows] = (out + added).to(wide.dtype)
    if whole := _rows(layout, "whole"):
        out, _ = _over(whole, kernel, (q, k, v, g, beta))
        parts |= zip(whole.runs, out.split([*map(len, whole.runs)], 1))
    return _joined([parts[run.rows] for run in layout.runs], wide[:, :0, :, :values], entering)


def mamba2_scan(
    kernel: Scan, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, raw_dt: Tensor, layout: Layout
) -> Tensor:
    """Run Mamba-2's scan over this rank's tokens, with each document's state carried across ranks.

    `dt` is the step that the kernel makes of `raw_dt`. A head's transition is one decay, so it needs no scan.
    """
    out, _ = _over(_rows(layout, "all"), kernel, (x, raw_dt, B, C))
    if not any(layout.cut_runs_by_rank):
        return out
    dtype, cut, groups = accumulation_dtype(x.dtype), layout.cut_runs, B.shape[2]
    cut_rows, sizes = _rows(layout, "cut"), [len(run.rows) for run in cut] or [0]
    # From here on heads are [groups, heads of a group], and there is no batch.
    xs, dts = (rows.take(y, cut_rows, 1)[0].unflatten(1, (groups, -1)).split(sizes) for y in (x, dt.to(dtype)))
    Bs, Cs = (rows.take(y, cut_rows, 1)[0].split(sizes) for y in (B, C))
    with torch.autocast(x.device.type, enabled=False):
        decays = [step * A.to(dtype).view(groups, -1) for step in dts]  # in logarithms
        states = []
        for values, step, keys, decay in zip(xs, dts, Bs, decays):
            after = F.pad(decay[1:], (0, 0, 0, 0, 0, 1)).flip(0).cumsum(0).flip(0)  # total - cumsum would cancel
            written = values * (step * after[: len(step)].exp())[..., None]
            states.append(torch.einsum("tghp,tgn->ghpn", written, keys.to(dtype)).flatten(0, 1))
        transitions = torch.stack([decay.sum(0).exp().view(-1, 1, 1) for decay in decays])
        entering = chain_states(torch.stack(states)[: len(cut)], transitions[: len(cut)], layout, torch.mul)

        parts = dict(zip(layout.runs, out.split([len(run.rows) for run in layout.runs] or [0], 1)))
        for run, queries, decay, state in zip(cut, Cs, decays, entering):
            if run.continues:
                added = torch.einsum("tgn,ghpn->tghp", queries.to(dtype), state.unflatten(0, (groups, -1)))
                parts[run] = (parts[run] + (added * decay.cumsum(0).exp()[..., None]).flatten(1, 2)).to(out.dtype)
    return _joined([*parts.values()], out[:, :0], entering)


def _over(runs: Rows, kernel: Scan, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    return _launch(kernel, [rows.take(x, runs, 1) for x in tensors], runs, None)


def _launch(
    kernel: Scan, tensors: Sequence[Tensor], runs: Rows, initial: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Call the kernel. Without runs it gets one token of zeros, whose output is dropped, to keep the autograd graph."""
    out, finals = kernel([*map(at_least_one_token, tensors)], runs or _ONE_TOKEN, initial)
    return out if runs else out[:, :0], finals


def _rows(layout: Layout, which: Literal["all", "cut", "whole"]) -> Rows:
    """The rows of these of this rank's runs. Every layer gets the same object, and so the same uploaded tensors."""

    def derive() -> Rows:
        return _shared_rows(tuple(run.rows for run in layout.runs if which == "all" or run.is_cut == (which == "cut")))

    return layout.once(("scan", which), derive)


@lru_cache(maxsize=8)
def _shared_rows(runs: tuple[range, ...]) -> Rows:
    """Batches with the same documents, such as one of a fixed length, share those tensors too."""
    return Rows(runs)


def _joined(parts: list[Tensor], nothing: Tensor, entering: Tensor) -> Tensor:
    """The empty tensors keep a rank that continues no run in backward's exchanges."""
    return torch.cat([*parts, nothing, entering[:0].to(nothing.dtype).reshape(nothing.shape)], 1)
