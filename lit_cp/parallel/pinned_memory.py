"""Pinned (page-locked) host memory of exactly the size that is asked for, and an arena that reuses it.

torch's pinned allocator rounds each block up to a power of two and never gives it back, so offloaded activations could
take twice their size, and more as lengths vary. Here ordinary pages are locked with `cudaHostRegister` instead.

The arena lets one tensor lie in several extents. Any free byte therefore serves any request, and whatever the order of
sizes, the arena holds little more than the most bytes that were ever in use at once.
"""

import gc
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from lit_cp.parallel.host_memory import HostMemoryError, host_memory

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every CUDA context of the process
_ALIGNMENT = 512  # bytes; copies are fastest between aligned addresses
# A node's ranks all grow at once. Each reads the free memory before each segment, and so overshoots by one at most.
_LARGEST_SEGMENT = 2**28
_LEFT_FREE = 0.05  # of the host's memory, for that overshoot and for the rest of the job


class _LockedPages(mmap.mmap):
    """Anonymous pages, which stay locked for as long as they are mapped.

    The mapping is a shared one: Linux copies private locked pages whenever a DataLoader forks a worker.
    """

    _address: int | None = None

    def lock(self, address: int, device: torch.device) -> None:
        """Pin the pages, which start at `address`. Raises HostMemoryError if CUDA cannot."""
        with torch.cuda.device(device):
            status = int(torch.cuda.cudart().cudaHostRegister(address, len(self), _PORTABLE))
        if status != 0:
            with suppress(RuntimeError):  # CUDA reports the error again at the next launch, so let that be this one
                torch.ones(1, device=device)
            raise HostMemoryError(f"CUDA could not pin {len(self) / 1e9:,.2f} GB of host memory (cudaError {status})")
        self._device = device
        self._process = os.getpid()
        self._address = address

    def __del__(self) -> None:
        if self._address is None or sys.is_finalizing() or self._process != os.getpid():
            return  # CUDA cannot be used at exit, or in a forked worker
        with torch.cuda.device(self._device):
            torch.cuda.synchronize(self._device)  # a copy may still be using the pages
            torch.cuda.cudart().cudaHostUnregister(self._address)


def host_bytes(size: int, device: torch.device) -> Tensor:
    """`size` bytes of host memory, pinned if `device` is a GPU. They go back to the system with the tensor."""
    if device.type != "cuda" or size == 0:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = _LockedPages(-1, size)
    memory = torch.frombuffer(pages, dtype=torch.uint8)  # its storage keeps `pages` alive
    pages.lock(memory.data_ptr(), device)
    return memory


class _Extent(NamedTuple):
    """A range of bytes in one of the arena's segments."""

    segment: int
    start: int
    stop: int


class Allocation:
    """Bytes of an arena, which takes them back once this object is freed. Copies run on the current stream."""

    def __init__(self, pieces: list[Tensor]) -> None:
        self._pieces, self._sizes = pieces, [len(piece) for piece in pieces]

    def copy_from(self, x: Tensor) -> None:
        """Start copying a contiguous tensor of this size in."""
        for piece, part in zip(self._pieces, self._split(x)):
            piece.copy_(part, non_blocking=True)

    def copy_to(self, x: Tensor) -> None:
        """Start copying out, into a contiguous tensor of this size."""
        for piece, part in zip(self._pieces, self._split(x)):
            part.copy_(piece, non_blocking=True)

    def _split(self, contiguous: Tensor) -> tuple[Tensor, ...]:
        flat = contiguous.as_strided((contiguous.numel(),), (1,))
        return flat.view(torch.uint8).split(self._sizes)


class Arena:
    """Host memory for copies of `device`'s tensors. It grows on demand, and is reused from step to step.

    All copies into and out of it must be on one stream. Freed bytes can then be handed out again at once, since the
    next copy into them is queued behind the last copy out of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._segments: list[Tensor] = []
        self._free: list[_Extent] = []
        # Allocations die on any thread, and even in the middle of `allocate`, so they only leave their extents here.
        self._returned: deque[list[_Extent]] = deque()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        """All that it holds, in use or not."""
        return sum(map(len, self._segments))

    def allocate(self, size: int) -> Allocation:
        """Take `size` bytes. Raises HostMemoryError, and stays usable, if the host or the job's cgroup has too few."""
        aligned = _round_up(size, _ALIGNMENT)
        with self._lock:
            try:
                self._grow_for(aligned)
            except HostMemoryError:
                gc.collect()  # the graph of a failed pass may be held by a reference cycle alone
                self._grow_for(aligned)
            extents = self._take(aligned)
        pieces = [self._segments[segment][start:stop] for segment, start, stop in extents]
        pieces[-1] = pieces[-1][: len(pieces[-1]) - (aligned - size)]
        allocation = Allocation(pieces)
        weakref.finalize(allocation, self._returned.append, extents)
        return allocation

    def _grow_for(self, size: int) -> None:
        """Add segments until `size` bytes are free."""
        self._reclaim()
        missing = size - sum(extent.stop - extent.start for extent in self._free)
        if missing <= 0:
            return
        missing = max(missing, size // 8)  # or slowly rising lengths would leave a great many tiny segments
        while missing > 0:
            memory = host_memory()
            if missing > memory.available - _LEFT_FREE * memory.limit:
                raise HostMemoryError(
                    f"this rank holds {self.nbytes / 1e9:,.2f} GB and needs {missing / 1e9:,.2f} GB more, but "
                    f"{memory}, and {_LEFT_FREE:.0%} must stay free"
                )
            length = _round_up(min(missing, _LARGEST_SEGMENT), mmap.PAGESIZE)
            with torch.inference_mode(False):
                self._segments.append(host_bytes(length, self._device))
            self._free.append(_Extent(len(self._segments) - 1, 0, length))
            missing -= length

    def _reclaim(self) -> None:
        """Add the returned extents to the free ones, in order, and join neighbours."""
        if not self._returned:
            return
        while self._returned:
            self._free += self._returned.popleft()
        joined: list[_Extent] = []
        for extent in sorted(self._free):
            if joined and (joined[-1].segment, joined[-1].stop) == (extent.segment, extent.start):
                extent = extent._replace(start=joined.pop().start)
            joined.append(extent)
        self._free = joined

    def _take(self, size: int) -> list[_Extent]:
        """The first `size` free bytes."""
        taken = []
        while size > 0:
            extent = self._free.pop(0)
            cut = min(extent.start + size, extent.stop)
            if cut < extent.stop:
                self._free.insert(0, extent._replace(start=cut))
            taken.append(extent._replace(stop=cut))
            size -= cut - extent.start
        return taken


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
