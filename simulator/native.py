"""The Python side of the C++ library in csrc/."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_library: ctypes.CDLL | None = None


class State(ctypes.Structure):
    """The library's settings and counters, which csrc/state.h explains."""

    _fields_ = [
        ("device_count", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
        ("computes_values", ctypes.c_int64),
        ("launches", ctypes.c_int64),
        ("device_bytes", ctypes.c_int64),
        ("peak_device_bytes", ctypes.c_int64),
        ("recent_peak_device_bytes", ctypes.c_int64),
        ("pinned_bytes", ctypes.c_int64),
        ("recent_peak_pinned_bytes", ctypes.c_int64),
        ("held_pinned_bytes", ctypes.c_int64),
        ("recent_peak_held_pinned_bytes", ctypes.c_int64),
    ]


def load(path: str, device_count: int, capacity: int, listener: Callable[[bytes, bytes], None]) -> None:
    """Load the library and import torch, which then has `device_count` cards of `capacity` bytes."""
    global _library
    if "torch" in sys.modules:
        raise RuntimeError("torch was imported before the simulator, and has already found that there is no CUDA.")
    _library = ctypes.CDLL(path)
    _library.simulator_state.restype = ctypes.POINTER(State)
    _library.simulator_resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _library.simulator_resize_storage.restype = ctypes.c_bool
    _library.simulator_host_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _library.simulator_host_unregister.argtypes = [ctypes.c_void_p]
    state().device_count, state().capacity = device_count, capacity

    import torch  # noqa: F401

    _library.simulator_register()
    _library.listener = _Listener(listener)  # kept, since C++ holds only its address
    _library.simulator_listen(_library.listener)


def library() -> ctypes.CDLL:
    if _library is None:
        raise RuntimeError("This needs simulated cards. Run the script with `scripts/simulate-gpu RANKS SCRIPT`.")
    return _library


def state() -> State:
    return library().simulator_state().contents


@contextmanager
def without_values() -> Iterator[None]:
    """Leave out the arithmetic on device tensors of floats and bytes, so that only the host's work takes time.

    Memory, launches, syncs and stream order are still tracked. Such tensors hold arbitrary values afterwards. Integers
    and booleans keep theirs, unless they are computed from floats.
    """
    before, state().computes_values = state().computes_values, 0
    try:
        yield
    finally:
        state().computes_values = before
