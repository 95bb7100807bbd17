"""`torch.cuda` for the simulated cards.

A CPU build lacks the bindings behind that module. Most have a twin in `torch.accelerator`, which works for any device
that the C++ library registers, and the rest are answered from the library's counters.
"""

import enum
from types import SimpleNamespace

import torch
from torch import _C

from simulator import native


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device: torch.device | int | None = None, priority: int = 0, **ids: int) -> "Stream":
        if ids:  # an existing stream, as `torch.cuda.current_stream` names it
            return super().__new__(cls, **ids)
        return super().__new__(cls, "cuda" if device is None else device, priority=priority)


class Event(torch.Event):
    def __new__(cls, *args: bool, **kwargs: bool) -> "Event":
        return super().__new__(cls, "cuda")


class CudaError(enum.IntEnum):
    success = 0
    invalid_value = 1
    host_memory_already_registered = 712
    host_memory_not_registered = 713


class Runtime:
    """What `torch.cuda.cudart()` gives."""

    cudaError = CudaError

    def cudaHostRegister(self, address: int, size: int, flags: int) -> CudaError:
        return CudaError(native.library().simulator_host_register(address, size))

    def cudaHostUnregister(self, address: int) -> CudaError:
        return CudaError(native.library().simulator_host_unregister(address))

    def cudaGetErrorString(self, error: int) -> str:
        return CudaError(error).name.replace("_", " ")


def install(sms: int) -> None:
    state = native.state()
    properties = _properties(sms, state.capacity)
    vars(_C).update(
        _cuda_init=lambda: None,
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_getDeviceCount=lambda: state.device_count,
        _cuda_getDevice=_C._accelerator_getDeviceIndex,
        _cuda_setDevice=_C._accelerator_setDeviceIndex,
        _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(_index(None)),
        _cuda_getCurrentStream=lambda index: _stream_ids(_C._accelerator_getStream(_index(index)).stream_id, index),
        _cuda_getDefaultStream=lambda index: _stream_ids(0, index),
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_setStream=lambda **ids: _C._accelerator_setStream(torch.Stream(**ids)),
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peak,
        _cuda_emptyCache=lambda: None,
        _cuda_clearCublasWorkspaces=lambda: None,
        _host_emptyCache=native.library().simulator_empty_host_cache,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cudart=Runtime(),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo wants two distinct functions
        _get_device_properties=lambda index: properties,
        Stream=Stream,
        Event=Event,
        default_generators=tuple(torch.Generator(f"cuda:{index}") for index in range(state.device_count)),
        device_count=lambda: state.device_count,
        mem_get_info=lambda device=None: (state.capacity - state.device_bytes, state.capacity),
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.version.cuda = "13.0"
    _patch_storage()


def _properties(sms: int, capacity: int) -> SimpleNamespace:
    """An H100's, but for its size."""
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        gcnArchName="NVIDIA H100 80GB HBM3",
        uuid="0",
        major=9,
        minor=0,
        total_memory=capacity,
        multi_processor_count=sms,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=232448,
        shared_memory_per_multiprocessor=233472,
        L2_cache_size=50 * 2**20,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


def _index(index: int | None) -> int:
    return _C._accelerator_getDeviceIndex() if index is None or index < 0 else index


def _stream_ids(stream: int, index: int | None) -> tuple[int, int, int]:
    return stream, _index(index), int(_C._autograd.DeviceType.CUDA)


def _exchange_device(index: int) -> int:
    return _C._accelerator_exchangeDevice(index) if index >= 0 else -1


def _memory_stats(index: int) -> dict[str, dict]:
    state = native.state()
    entry = {"all": {"current": state.device_bytes, "peak": state.peak_device_bytes}}
    return {"allocated_bytes": entry, "reserved_bytes": entry}


def _reset_peak(index: int = 0) -> None:
    native.state().peak_device_bytes = native.state().device_bytes


def _patch_storage() -> None:
    """A CPU build refuses to resize a CUDA storage, as FSDP does to free it, and to make one, as `deepcopy` does."""
    resize_elsewhere, clone_elsewhere = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage.device.type != "cuda":
            return resize_elsewhere(storage, size)
        if not native.library().simulator_resize_storage(storage._cdata, size):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        return storage

    def clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if storage.device.type != "cuda":
            return clone_elsewhere(storage)
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage().copy_(storage)

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_, clone
