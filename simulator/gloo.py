"""Count the collectives on host tensors that the host waits for. They run on torch's own gloo."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from simulator import events, native

# The methods of ProcessGroup behind the functions of torch.distributed. Not every version of torch has them all.
_METHODS = (
    "allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier",
    "allgather", "_allgather_base", "all_gather_single", "reduce_scatter", "_reduce_scatter_base",
    "reduce_scatter_single", "alltoall", "alltoall_base", "all_to_all_single", "send", "recv", "recv_anysource",
)  # fmt: skip


class CountedWork:
    """A collective in flight, which counts when the host first waits for it."""

    def __init__(self, work: dist.Work, name: str) -> None:
        self._work, self._name = work, name
        self._launches_at_start = native.state().launches
        self._is_counted = False

    def wait(self, *args: object, **kwargs: object) -> bool:
        if not self._is_counted:
            self._is_counted = True
            is_deferred = native.state().launches != self._launches_at_start
            events.record("gloo", f"{self._name}, after other launches" if is_deferred else self._name)
        return self._work.wait(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._work, name)


def install() -> None:
    for name in _METHODS:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _counted(getattr(dist.ProcessGroup, name), name))


def _counted(method: Callable[..., dist.Work | None], name: str) -> Callable[..., object]:
    @functools.wraps(method)
    def call(group: dist.ProcessGroup, *args: object, **kwargs: object) -> object:
        work = method(group, *args, **kwargs)
        if any(tensor.device.type != "cpu" for tensor in _tensors(args)):
            events.record("nccl", name)  # on torch's "fake" group, which stands for NCCL
            return work
        if work is None:  # it has waited already
            events.record("gloo", name)
            return None
        return CountedWork(work, name)

    return call


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
