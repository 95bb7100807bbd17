"""Run a block whole and sharded over the real ranks, on a short piece of a real batch, and compare with gradients."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_cp.compat import torch_compat
from lit_cp.context.group import ContextParallelGroup
from lit_cp.context.layout import Layout
from lit_cp.distributed.rank_sync import brief
from lit_cp.kernels.failures import raise_if_out_of_memory
from lit_cp.models.plain.calls import mapped
from lit_cp.models.plain.place import RankShare
from lit_cp.models.plain.plan import Style
from lit_cp.models.plain.sharded import all_whole, split
from lit_cp.models.plain.snapshot import Snapshot
from lit_cp.models.plain.trial import WithoutChance, trying
from lit_cp.models.plain.watch import Places
from lit_cp.parallel.dry_run import Call, Together, difference
from lit_cp.plan.mask import Mask

_SHORT = 256  # a sequence of up to so many tokens is its own probe
_CUT = 47  # the tokens that are kept of each longer argument, unless the ranks need more


class _ProbeShare(RankShare):
    """Attends by the mask that was recognised, but densely: neither FP8 nor dropout's seed then plays a part."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, dropout_p: float) -> Tensor:
        keys = torch.arange(self.length, device=q.device)
        distance, seen = keys[:, None] - keys, q.new_zeros(self.length, self.length, dtype=torch.bool)
        for rows, columns, band in mask.slices:
            block = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
            seen[block] |= (band.nearest <= distance[block]) & (distance[block] <= band.farthest)
        q, k, v = (x.transpose(1, 2) for x in (q, self.gather(k, 1), self.gather(v, 1)))
        mine = seen[self.positions.to(q.device)]
        return F.scaled_dot_product_attention(q, k, v, mine, dropout_p, scale=scale, enable_gqa=True).transpose(1, 2)


def disproof(
    forward: Callable[..., Any],
    call: Call,
    places: Places,
    styles: dict[nn.Module, Style],
    group: ContextParallelGroup,
    together: Together,
    may_cut: bool,
) -> str | None:
    """How the sharded block differs from the whole one, if it does and a probe can be made. All peers must call it."""

    def mean(x: Tensor) -> Tensor:
        return group.all_reduce(x / group.size)

    def run(change: Callable[[Call], Call], /, *args: Any, **kwargs: Any) -> Any:
        given = change(Call(call.module, args, kwargs))
        snapshot = Snapshot(given)
        try:
            with torch_compat.without_saved_tensor_hooks():  # under them, a checkpoint would forget where tokens lie
                return all_whole(given.to(forward))
        finally:
            snapshot.restore()

    whole = partial(run, lambda given: given)
    with trying(call), sdpa_kernel(SDPBackend.MATH), WithoutChance():
        for short, runs in _probes(call, places, group.size, may_cut):
            if any(together(_raised(partial(short.copy().to, whole)))):
                continue
            layout = Layout(group, (0, max(stop for _, stop in runs.values())), True, ulysses_size=1)
            share = _ProbeShare(layout, lambda fn, /, *args, **kwargs: fn(*args, **kwargs))
            share.styles = styles
            at = {n: replace(p, share=share, start=runs[n][0], stop=runs[n][1]) for n, p in places.items()}
            in_shares = partial(run, partial(mapped, change=partial(_split, at)))
            short = short.changed(partial(_first_ranks, group))
            try:
                return difference(whole, in_shares, short, mean=mean)
            except Exception as error:
                raise_if_out_of_memory(error)
                return f"it raised {brief(error)}"
            finally:
                share.is_over = True
    return None


def _split(places: Places, number: int, x: Tensor) -> Tensor:
    return split(x, places[number]) if number in places else x


def _first_ranks(group: ContextParallelGroup, x: Tensor) -> Tensor:
    """Dropout before the blocks gives each rank other values."""
    if not x.is_floating_point():
        return x
    return group.all_reduce(torch.zeros_like(x) if group.rank else x.detach()).requires_grad_(x.requires_grad)


def _raised(fn: Callable[[], object]) -> bool:
    try:
        fn()
    except Exception as error:
        raise_if_out_of_memory(error)
        return True
    return False


def _probes(call: Call, places: Places, ranks: int, may_cut: bool) -> Iterator[tuple[Call, dict[int, tuple[int, int]]]]:
    """Short calls, of which the block may take one, each with the run of tokens that its split arguments hold."""
    length, runs = next(iter(places.values())).share.length, {n: (p.start, p.stop) for n, p in places.items()}
    edges = sorted({0, length, *(edge for run in runs.values() for edge in run)})
    if edges[-1] != max(stop for _, stop in runs.values()):
        return
    if length <= max(_SHORT, 2 * ranks):
        yield call, runs
    elif may_cut and all(place.is_flat for place in places.values()):
        kept = (min(stop - start, max(_CUT, 2 * ranks)) for start, stop in pairwise(edges))
        moved = dict(zip(edges, accumulate(kept, initial=0)))
        sizes = {stop - start: moved[stop] - moved[start] for start, stop in (*runs.values(), (0, length))}

        def cut(spared: int, number: int, x: Tensor) -> Tensor:
            for dim in [places[number].dim] if number in places else range(x.ndim - spared):
                x = x.narrow(dim, 0, sizes.get(x.shape[dim], x.shape[dim]))
            return x

        for spared in (0, 1):  # a last axis as long as the sequence may be a width
            yield mapped(call, partial(cut, spared)), {n: (moved[a], moved[b]) for n, (a, b) in runs.items()}
