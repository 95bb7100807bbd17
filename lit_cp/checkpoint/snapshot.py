"""A checkpoint's contents as they are now, in host memory that is used again for the next."""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_cp.parallel.host_memory import HostMemoryError, host_memory
from lit_cp.parallel.pinned_memory import host_bytes

_USABLE = 0.8  # of a node's free memory


class Snapshots:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: dict[object, list[Tensor]] = {}  # by shape and kind
        self._lent: list[Tensor] = []

    def reserve(self, like: list[Tensor], ranks: int) -> None:
        """Getting memory takes longer than copying into it."""
        with suppress(OSError, RuntimeError):  # `take` will try again, and say so
            _require_room(like, ranks)
            for x in like:
                room = _pinned_like(x) if _can_pin(x) else torch.zeros_like(x, device="cpu")
                self._spare.setdefault(_kind(x), []).append(room)

    @torch.no_grad()
    def take(self, contents: Any, ranks: int) -> Callable[[], Any]:
        """The result gives a copy of `contents`, until `release`. `ranks` of this node each take about as much."""
        stream = io.BytesIO()
        pickler = _WithoutTensors(stream)
        pickler.dump(contents)
        rooms = [free.pop() if (free := self._spare.get(_kind(x))) else None for x in pickler.tensors]
        _require_room([x for x, room in zip(pickler.tensors, rooms) if room is None], ranks)
        copies = [_copied(x, room) for x, room in zip(pickler.tensors, rooms)]
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._lent += [x for x in copies if type(_local(x)) is Tensor and x.layout == torch.strided]
        return _WithTensors(io.BytesIO(stream.getvalue()), copies).load

    def release(self) -> None:
        for x in self._lent:
            self._spare.setdefault(_kind(x), []).append(x)
        self._lent = []

    def clear(self) -> None:
        self._spare, self._lent = {}, []


def _tensor_number(number: int) -> Tensor:
    raise NotImplementedError("This only stands for a tensor in a pickle.")


class _WithoutTensors(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        self.tensors.append(value)
        return _tensor_number, (len(self.tensors) - 1,)


class _WithTensors(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(stream)
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _tensor_number else found


def _copied(x: Tensor, room: Tensor | None) -> Tensor:
    if room is None and not _can_pin(x):
        return x.to("cpu", copy=True)
    room = _pinned_like(x) if room is None else room
    _local(room).copy_(_local(x), non_blocking=True)
    return room


def _can_pin(x: Tensor) -> bool:
    """Whether it is a dense tensor on a GPU, whose copy into pinned memory does not make the host wait."""
    local = _local(x)
    return local.is_cuda and type(local) in (Tensor, nn.Parameter) and x.layout == torch.strided and local.numel() > 0


@torch.no_grad()
def _pinned_like(x: Tensor) -> Tensor:
    """An empty host tensor, or DTensor, like `x`. torch's own pinned memory would be rounded up to a power of two."""
    room = torch.empty_like(x, device="cpu")
    local = _local(room)
    pinned = host_bytes(local.nbytes, _local(x).device)
    local.set_(pinned.untyped_storage(), 0, local.shape, local.stride())
    return room


def _require_room(tensors: list[Tensor], ranks: int) -> None:
    needed = sum(_local(x).numel() * x.element_size() for x in tensors)
    if needed * ranks > _USABLE * (memory := host_memory()).available:
        raise HostMemoryError(
            f"{ranks} rank(s) need {needed / 1e9:.1f} GB each, and {memory.owner} has {memory.available / 1e9:.1f} free"
        )


def _local(x: Tensor) -> Tensor:
    with torch.no_grad():
        return x.to_local() if isinstance(x, DTensor) else x


def _kind(x: Tensor) -> object:
    sharding = (x.device_mesh, x.placements) if isinstance(x, DTensor) else None
    return type(_local(x)), x.layout, x.shape, x.dtype, sharding
