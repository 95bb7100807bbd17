"""What the benchmark and check scripts share: ranks on this machine, timing, memory and tables."""

import ctypes
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

_SHAPE = 'ip link set lo up && tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 100ms && exec "$@"'
SLOW_LINK = ["unshare", "-rn", "sh", "-c", _SHAPE, "sh"]  # runs the command after it in a network namespace of its own


def spawn(ranks: int, fn: Callable[..., Any], *args: Any, backend: str = "gloo") -> Any:
    """Run `fn(*args)` on `ranks` new processes of one thread each, and return rank 0's result.

    Over NCCL, ranks that must share a card pose as separate hosts, since it refuses two on one card of one host.
    """
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (ranks, folder, backend, fn, args), nprocs=ranks)
        return pickle.loads(Path(folder, "result").read_bytes())


def _rank_main(rank: int, ranks: int, folder: str, backend: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    if backend == "nccl":
        if ranks > torch.cuda.device_count():
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank if ranks <= torch.cuda.device_count() else 0)
    dist.init_process_group(backend, init_method=Path(folder, "store").as_uri(), rank=rank, world_size=ranks)
    result = fn(*args)
    if rank == 0:
        Path(folder, "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def playing_one_rank() -> AbstractContextManager[object]:
    """For torch's fake process group. The other ranks answer as this one does, so what arrives is finite."""

    def all_to_all(output: Tensor, sent: Tensor, *sizes: Any, **options: Any) -> Any:
        count = min(output.numel(), sent.numel())
        output.view(-1)[:count].copy_(sent.view(-1)[:count])
        output.view(-1)[count:].zero_()
        return mock.Mock(wait=bool)

    def send_and_receive(ops: list[dist.P2POp]) -> list[Any]:
        sent = [op.tensor for op in ops if op.op is dist.isend]
        arriving = (op.tensor for op in ops if op.op is dist.irecv)
        return [all_to_all(inbox, sent.pop() if sent else inbox[:0]) for inbox in arriving]

    return mock.patch.multiple(dist, all_to_all_single=all_to_all, batch_isend_irecv=send_and_receive)


def seconds(fn: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device.type).synchronize
    synchronize()
    start = time.perf_counter()
    fn()
    synchronize()
    return time.perf_counter() - start


def loopback_bytes() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines() if sys.platform == "linux" else []
    return sum(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith("lo:"))


def peak_bytes(fn: Callable[[], object], device: torch.device) -> int:
    """The most memory in use while `fn` ran: tensors on a GPU, and the whole resident process on Linux CPUs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        fn()
        return torch.cuda.max_memory_allocated()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    fn()
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def return_freed_memory() -> None:
    """Make processes spawned from here on hand freed tensors back at once, so that resident memory tracks them."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "32768"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
