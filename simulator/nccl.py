"""A process group that torch.distributed takes for NCCL's, with gloo underneath.

It has NCCL's rules: tensors are contiguous and on the group's device, an asynchronous operation runs on the group's own
stream, and `wait()` orders the caller's stream after it without a host sync. A missing `wait()` is therefore a race.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from simulator import events
from simulator.operators import launch

DEFAULT_TIMEOUT = timedelta(minutes=10)

Tensors = Sequence[Tensor]
Options = Any  # torch has a class for each collective, with no common base
# Starts an operation on gloo, given the host's views of the tensors that it writes and of those that it reads.
Start = Callable[[list[Tensor], list[Tensor]], dist.Work | None]


class Work(dist.Work):
    """An operation in flight. Like NCCL's, it keeps its tensors from being freed until it is waited for."""

    def __init__(self, transfer: dist.Work | None, end: torch.Event, tensors: Tensors) -> None:
        super().__init__()
        self._transfer, self._end, self._tensors = transfer, end, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._transfer is not None:
            self._transfer.wait()
        torch.cuda.current_stream().wait_event(self._end)
        self._transfer, self._tensors = None, ()
        return True


class ProcessGroupNCCL(dist.ProcessGroup):
    """It is its own back end, since Python can implement a process group but not a back end."""

    supports_splitting = True

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.global_ranks_in_group: list[int] = []
            self._timeout = DEFAULT_TIMEOUT

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        super().__init__(rank, size)
        self.options, self._store = options, store
        self._stream: torch.Stream | None = None
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, self._gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.NCCL)

    def getBackendName(self) -> str:
        return "nccl"

    def get_group_store(self) -> dist.Store:
        return self._store

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device

    def _get_backend(self, device: torch.device) -> "ProcessGroupNCCL":
        if torch.device(device).type != "cuda":
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self._gloo._set_default_timeout(timeout)

    def _set_sequence_number_for_group(self) -> None:
        """Only torch's debugging tools read that number."""

    def split_group(
        self, ranks: list[int], timeout: timedelta, opts: Options, group_name: str, group_desc: str, **_: object
    ) -> "ProcessGroupNCCL | None":
        self._gloo.barrier().wait()  # ncclCommSplit is a collective of the parent
        if self.rank() not in ranks:
            return None
        group = type(self)(dist.PrefixStore(group_name, self._store), ranks.index(self.rank()), len(ranks), opts)
        group._set_group_name(group_name)
        group._set_group_desc(group_desc)
        return group

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        opts = opts or dist.AllreduceOptions()
        return self._run("all_reduce", tensors, [], lambda written, _: self._reduce(written[0], opts.reduceOp), opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options) -> Work:
        def start(written: list[Tensor], _: list[Tensor]) -> None:
            for tensor in written:
                self._reduce(tensor, opts.reduceOp)

        return self._run("all_reduce", tensors, [], start, opts)

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        def start(written: list[Tensor], _: list[Tensor]) -> None:
            self._reduce(written[0] if self.rank() == opts.rootRank else written[0].clone(), opts.reduceOp)

        return self._run("reduce", tensors, [], start, opts)

    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        return self._run("broadcast", tensors, [], lambda written, _: self._gloo.broadcast(written, opts), opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> dist.Work:
            return self._gloo.allgather([written], read)

        return self._run("all_gather", outputs[0], inputs, start, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> None:
            for whole, part in zip(written, read, strict=True):
                self._require_parts(whole, part)
                # The part is copied, since it may lie inside the whole.
                self._gloo.allgather([list(whole.view(self.size(), -1))], [part.flatten().clone()]).wait()

        return self._run("all_gather", outputs, inputs, start, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> None:
            for part, whole in zip(written, read, strict=True):
                self._require_parts(whole, part)
                self._reduce(total := whole.clone(), opts.reduceOp)
                part.view(-1).copy_(total.view(self.size(), -1)[self.rank()])

        return self._run("reduce_scatter", outputs, inputs, start, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> None:
            self._reduce(total := torch.cat([part.flatten() for part in read]), opts.reduceOp)
            written[0].view(-1).copy_(total.split([part.numel() for part in read])[self.rank()])

        return self._run("reduce_scatter", outputs, inputs[0], start, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Options
    ) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> dist.Work:
            return self._gloo.alltoall_base(written[0], read[0], output_sizes, input_sizes, opts)

        return self._run("all_to_all", [output], [input], start, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> None:
            arriving, sent = [x.numel() for x in written], [x.numel() for x in read]
            inbox, outbox = written[0].new_empty(sum(arriving)), torch.cat([x.flatten() for x in read])
            self._gloo.alltoall_base(inbox, outbox, arriving, sent, opts).wait()
            for target, part in zip(written, inbox.split(arriving)):
                target.view(-1).copy_(part)

        return self._run("all_to_all", outputs, inputs, start, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> dist.Work:
            return self._gloo.scatter(written, [read] if read else [], opts)

        return self._run("scatter", outputs, inputs[0] if inputs else [], start, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Work:
        def start(written: list[Tensor], read: list[Tensor]) -> dist.Work:
            return self._gloo.gather([written] if written else [], read, opts)

        return self._run("gather", outputs[0] if outputs else [], inputs, start, opts)

    # NCCL has no tags: messages between two ranks are matched by their order alone.
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._run("send", [], tensors, lambda _, read: self._gloo.send(read, peer, 0), None)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._run("recv", tensors, [], lambda written, _: self._gloo.recv(written, peer, 0), None)

    def barrier(self, opts: Options = None) -> Work:
        work = self._run("barrier", [], [], lambda *_: self._gloo.barrier(), None)
        work.wait()
        torch.cuda.current_stream().synchronize()
        return work

    # The names that older versions of torch call.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _run(self, name: str, written: Tensors, read: Tensors, start: Start, opts: Options) -> Work:
        for tensor in (*written, *read):
            self._check(tensor)
        events.record("nccl", f"{name} on {self.group_desc} of {self.size()}")
        stream = torch.cuda.current_stream()
        if getattr(opts, "asyncOp", True):
            self._stream = self._stream or torch.cuda.Stream()
            self._stream.wait_stream(stream)
            stream = self._stream
        with torch.cuda.stream(stream), launch(name, written, read) as views:
            transfer = start(views[: len(written)], views[len(written) :])
        # The caller need not wait for a collective on its own stream, so its values must be there now. A message has
        # to stay in flight, since its peer may first send one of its own.
        if transfer is not None and name not in ("send", "recv"):
            transfer.wait()
            transfer = None
        return Work(transfer, stream.record_event(), (*written, *read))

    def _check(self, tensor: Tensor) -> None:
        self._get_backend(tensor.device)
        if self.bound_device_id is not None and tensor.device != self.bound_device_id:
            raise RuntimeError(
                f"Tensor found on device {tensor.device} but backend constrained to {self.bound_device_id}"
            )
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype == torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")

    def _require_parts(self, whole: Tensor, part: Tensor) -> None:
        if whole.dtype != part.dtype:
            raise TypeError("The output tensor must have the same type as the input tensor")
        if whole.numel() != part.numel() * self.size():
            raise ValueError(f"{whole.numel()} elements are not {self.size()} parts of {part.numel()}")

    def _reduce(self, tensor: Tensor, op: dist.ReduceOp) -> None:
        """All-reduce in place. Only NCCL has the mean."""
        is_mean = op == dist.ReduceOp.AVG
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if is_mean else op
        self._gloo.allreduce([tensor], options).wait()
        if is_mean:
            tensor.div_(self.size(), rounding_mode=None if tensor.is_floating_point() else "trunc")


def install() -> None:
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = DEFAULT_TIMEOUT
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    torch._C._nccl_version = lambda: (2 << 32) + (29 << 16)  # 2.29.0
    torch._C._nccl_version_suffix = lambda: b""
