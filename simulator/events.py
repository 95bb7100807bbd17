"""Where the simulated cards report what happens, and which line of the program caused it."""

import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_OWN_FOLDER = f"{Path(__file__).parent}{os.sep}"
_LIBRARY_FOLDERS = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), sysconfig.get_path("stdlib"))


class Event(NamedTuple):
    what: str
    where: str

    def __str__(self) -> str:
        return f"{self.what} at {self.where}"


# Each is given an event's kind, the event and its amount. The open measurements are here.
listeners: list[Callable[[str, Event, int], None]] = []
faults: Counter[Event] = Counter()
_lines_of_frees: dict[str, str] = {}


def record(kind: str, what: str, amount: int = 1) -> None:
    if listeners:  # finding the line takes time, which a benchmark of the host should not pay
        event = Event(what, calling_line())
        for listener in list(listeners):
            listener(kind, event, amount)


def on_native_event(raw_kind: bytes, raw_what: bytes) -> None:
    """Take a host sync or a fault from the C++ library."""
    kind, what = raw_kind.decode(), raw_what.decode()
    if kind == "sync":
        record("sync", what)
    elif kind == "free in use":  # a fault only if the memory is used again too soon
        _lines_of_frees[what] = calling_line()
    elif kind == "early free":
        _fail(Event(f"early free, seen at {calling_line()}: {what}", _lines_of_frees[what]))
    else:
        _fail(Event(f"{kind}: {what}", calling_line()))


def _fail(fault: Event) -> None:
    """Print the fault at once. It fails the run at its end, since the program might swallow an exception."""
    if fault not in faults:
        sys.stderr.write(f"simulate-gpu: rank {os.environ['RANK']}: {fault}\n")
    faults[fault] += 1


def calling_line() -> str:
    """The innermost line of the script or of lit_cp, with the line of the library that it called, if any."""
    in_library = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((_OWN_FOLDER, "<")):
            line = f"{_shortened(path)}:{frame.f_lineno}"
            if line.startswith("lit_cp/") or not path.startswith(_LIBRARY_FOLDERS):
                return f"{line} (in {in_library})" if in_library else line
            in_library = in_library or line
        frame = frame.f_back
    return in_library or "a backward function of torch's own"


def _shortened(path: str) -> str:
    for folder in _LIBRARY_FOLDERS:
        if path.startswith(folder):
            return path[len(folder) + 1 :]
    # The longest path wins, since a checkout may itself be called lit_cp.
    for folder in sorted(filter(None, sys.path), key=len, reverse=True):
        if path.startswith(folder + os.sep):
            return path[len(folder) + 1 :]
    return path
