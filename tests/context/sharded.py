"""Run a Case on the ranks of the current process group."""

from contextlib import contextmanager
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


@contextmanager
def messages():
    """Collects each exchange's messages, as torch is given them."""
    found, real = [], dist.batch_isend_irecv
    with mock.patch.object(dist, "batch_isend_irecv", lambda ops: found.append(ops) or real(ops)):
        yield found


def bytes_in(exchanges):
    return sum(op.tensor.nbytes for ops in exchanges for op in ops if op.op is dist.isend)


def assert_exact(found, expected):
    for name, a, b in zip(("out", "dq", "dk", "dv", "dsinks")[: len(expected)], found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-9, atol=1e-9, msg=lambda text, name=name: f"{name}: {text}")


def errors(found, expected):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])
