"""Operations that need rows of their own document from other ranks: a few before each run, or all of them."""

from collections.abc import Callable, Sequence
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.context.layout import Layout
from lit_cp.kernels import rows
from lit_cp.plan.runs import rows_of
from lit_cp.plan.schedule import Rows


@torch.compiler.disable
def halo(fn: Callable[[Tensor], Tensor], x: Tensor, layout: Layout, reach: int) -> Tensor:
    """`fn` of each whole document, for this rank's tokens. Every rank of the group must call it.

    Args:
        fn: maps `[batch, tokens, ...]` to as many tokens, each of which depends only on itself and on the `reach`
            before it, as in a causal convolution. It is called once, and sees zeros before a document's start.
        x: `[batch, tokens, ...]`, for the tokens that `layout.shard` gives this rank.
        layout: from `group.layout`; it holds the documents.
        reach: how far back `fn` reads: `(kernel_size - 1) * dilation`.
    """
    layout.require_local("halo", x)
    if isinstance(reach, bool) or not isinstance(reach, Integral) or reach < 0:
        raise ValueError(f"reach must be a whole number of tokens, at least 0; got {reach!r}.")
    layout.agree_once("halo", {"the reach": reach})
    wanted = [
        [range(max(run.tokens.start - reach, run.document.start), run.tokens.start) for run in own if run.continues]
        for own in layout.cut_runs_by_rank
    ]
    *arrived, nothing = fetch(x, layout, wanted)
    before, zeros = iter(arrived), x.new_zeros(len(x), reach, *x.shape[2:])
    parts = [nothing]
    for run, own in zip(layout.runs, x.split([len(run.rows) for run in layout.runs] or [0], 1)):
        earlier = next(before) if run.continues else zeros
        parts += [zeros[:, earlier.shape[1] :], earlier, own]
    joined = at_least_one_token(torch.cat(parts, 1))
    out = fn(joined)
    if not isinstance(out, Tensor) or out.shape[:2] != joined.shape[:2]:
        found = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise ValueError(f"fn must return the batch and tokens that it is given, {tuple(joined.shape[:2])}: {found}.")
    sizes = [size for run in layout.runs for size in (reach, len(run.rows))] or [1, 0]
    return torch.cat(out.split(sizes, 1)[1::2], 1)


def whole_documents(x: Tensor, layout: Layout) -> tuple[dict[range, Tensor], Tensor]:
    """Every document in which this rank has a token, and a tensor without tokens that `fetch` explains."""
    wanted = [list(dict.fromkeys(run.document for run in own)) for own in layout.cut_runs_by_rank]
    *arrived, nothing = fetch(x, layout, wanted)
    own = zip(layout.runs, x.split([len(run.rows) for run in layout.runs] or [0], 1))
    return {run.document: part for run, part in own} | dict(zip(wanted[layout.group.rank], arrived)), nothing


def fetch(x: Tensor, layout: Layout, wanted: Sequence[Sequence[range]]) -> Sequence[Tensor]:
    """This rank's ranges among those that each rank wants. They lie in documents that are cut.

    A last tensor has no tokens. Using it keeps a rank that wants nothing in backward's exchange.
    """
    if not any(wanted):
        return [x[:, :0]]
    layout.agree_once("fetching rows", {"the shape, without tokens": (len(x), *x.shape[2:]), "the dtype": x.dtype})
    mine = wanted[layout.group.rank]
    leaving = [[held for _, held in rows_of(theirs, layout.cut_runs)] for theirs in wanted]
    sent = rows.take(x, Rows(tuple(held for own in leaving for held in own)), 1)
    coming = [list(rows_of(mine, own)) for own in layout.cut_runs_by_rank]
    (arrived,) = layout.group.route(
        [[part] for part in sent.split([sum(map(len, own)) for own in leaving], 1)],
        [[(len(x), sum(len(held) for _, held in own), *x.shape[2:])] for own in coming],
    )
    pieces = {}  # by the range that they belong to, and their first token
    for message, own, runs in zip(arrived, coming, layout.cut_runs_by_rank):
        for (index, held), piece in zip(own, message.split([len(held) for _, held in own] or [0], 1)):
            pieces[index, next(run.tokens.start for run in runs if held.start in run.rows)] = piece
    joined = torch.cat([arrived[0][:, :0], *(pieces[key] for key in sorted(pieces))], 1)
    return joined.split([*map(len, mine), 0], 1)


def at_least_one_token(x: Tensor) -> Tensor:
    """A rank without tokens computes on a token of zeros, so that its parameters and peers still get gradients."""
    return x if x.shape[1] else F.pad(x, (0, 0) * (x.ndim - 2) + (0, 1))
