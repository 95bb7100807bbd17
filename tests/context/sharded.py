"""Run a Case on the ranks of the current process group."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import lit_cp


def attend(case, ulysses_size, dtype=torch.float64, *, device="cpu", attention=lit_cp.attention, group=(), **options):
    """What `case.expected()` gives, computed in shards and gathered."""
    group = lit_cp.ContextParallelGroup(ulysses_size=ulysses_size, **dict(group))
    layout = group.layout(case.bounds[-1], case.causal, case.bounds, **case.mask)
    q, k, v, sinks, dout = case.tensors()
    q, k, v, dout = (layout.shard(x.to(device, dtype)) for x in (q, k, v, dout))
    leaves = [x.requires_grad_() for x in (q, k, v)]
    if sinks is not None:
        options["sinks"] = sinks.to(device).requires_grad_()
        leaves.append(options["sinks"])
    out = attention(q, k, v, layout, **case.options, **options)
    assert out.dtype == dtype
    gradients = torch.autograd.grad(out, leaves, dout)
    results = [layout.gather(x.detach()) for x in (out, *gradients[:3])] + [group.all_reduce(x) for x in gradients[3:]]
    return [x.double().cpu() for x in results]


class Message(NamedTuple):
    """One exchange, as torch is given it. `sent` has the bytes for each other rank of the job that gets any."""

    operation: str
    group: dist.ProcessGroup
    sent: dict[int, int]
    peers: int  # sends and receives that it posts


@contextmanager
def messages():
    """Collects attention's exchanges."""
    found, point_to_point, all_to_all = [], dist.batch_isend_irecv, dist.all_to_all_single

    def spy_on_sends(ops):
        sent = {op.peer: op.tensor.nbytes for op in ops if op.op is dist.isend}
        found.append(Message("sends", ops[0].group, sent, len(ops)))
        return point_to_point(ops)

    def spy_on_all_to_all(inbox, outbox, arriving, sizes, group, **options):
        if group.group_desc == "ulysses":
            by_rank = zip(dist.get_process_group_ranks(group), sizes, strict=True)
            sent = {rank: size for rank, size in by_rank if size and rank != dist.get_rank()}
            found.append(Message("all-to-all", group, sent, 0))
        return all_to_all(inbox, outbox, arriving, sizes, group, **options)

    with mock.patch.multiple(dist, batch_isend_irecv=spy_on_sends, all_to_all_single=spy_on_all_to_all):
        yield found


def bytes_in(exchanges):
    return sum(size for message in exchanges for size in message.sent.values())


def assert_exact(found, expected):
    for name, a, b in zip(("out", "dq", "dk", "dv", "dsinks")[: len(expected)], found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-9, atol=1e-9, msg=lambda text, name=name: f"{name}: {text}")


def errors(found, expected):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])
