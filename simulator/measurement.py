"""Count what a stretch of a program asks of its card and of the host."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from simulator import events, native
from simulator.events import Event


@dataclass(eq=False)
class Measurement:
    """One rank's figures, on all of its threads. They are complete once the block that measures them has ended.

    The counters of events are keyed by `(what, where)`, and `.total()` gives their sum.
    """

    syncs: Counter[Event] = field(default_factory=Counter)  # the host waits for the card
    host_collectives: Counter[Event] = field(default_factory=Counter)  # gloo calls that the host waits for
    nccl_operations: Counter[Event] = field(default_factory=Counter)  # each send and receive is one
    attention_launches: Counter[str] = field(default_factory=Counter)  # by kernel and pass, as "cudnn forward"
    attention_pairs: Counter[str] = field(default_factory=Counter)  # visible query-key pairs, over all query heads
    launches: int = 0  # operators, copies and collectives
    start_device_bytes: int = 0
    peak_device_bytes: int = 0
    peak_pinned_bytes: int = 0  # as asked for
    held_pinned_bytes: int = 0  # as torch's host allocator would hold them: rounded up, and never returned

    def _count(self, kind: str, event: Event, amount: int) -> None:
        if kind == "attention":
            self.attention_launches[event.what] += 1
            self.attention_pairs[event.what] += amount
        else:
            {"sync": self.syncs, "gloo": self.host_collectives, "nccl": self.nccl_operations}[kind][event] += amount


_open: dict[Measurement, int] = {}  # each with the number of launches before it


@contextmanager
def measure() -> Iterator[Measurement]:
    """Measure the block. Measurements may nest and overlap, and leave `torch.cuda`'s own peak alone."""
    found = _start()
    try:
        yield found
    finally:
        _stop(found)


@contextmanager
def measure_steps(on_step: Callable[[int, Measurement], None] | None = None) -> Iterator[list[Measurement]]:
    """Measure each optimizer step in the block, from the end of the one before, or from the start of the block.

    The list grows as steps end, and `on_step` is given each one's number, from 1, and its figures.
    """
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps: list[Measurement] = []
    current = _start()

    def end_step(*_: object) -> None:
        nonlocal current
        if _is_inner_optimizer():
            return
        _stop(current)
        steps.append(current)
        if on_step is not None:
            on_step(len(steps), current)
        current = _start()

    try:
        with register_optimizer_step_post_hook(end_step):
            yield steps
    finally:
        _stop(current)


def _is_inner_optimizer() -> bool:
    """Whether the optimizer whose hooks are running is stepped by another, which makes one step of the two."""
    hook_runner = inspect.currentframe().f_back.f_back  # torch's wrapper of every optimizer's `step`
    frame = hook_runner.f_back
    while frame is not None and frame.f_code is not hook_runner.f_code:
        frame = frame.f_back
    return frame is not None


def _start() -> Measurement:
    _collect()
    found = Measurement(start_device_bytes=native.state().device_bytes)
    _open[found] = native.state().launches
    events.listeners.append(found._count)
    return found


def _stop(found: Measurement) -> None:
    _collect()
    if found in _open:
        found.launches = native.state().launches - _open.pop(found)
        events.listeners.remove(found._count)


def _collect() -> None:
    """Add the library's peaks to every open measurement, and start them afresh."""
    state = native.state()
    for found in _open:
        found.peak_device_bytes = max(found.peak_device_bytes, state.recent_peak_device_bytes)
        found.peak_pinned_bytes = max(found.peak_pinned_bytes, state.recent_peak_pinned_bytes)
        found.held_pinned_bytes = max(found.held_pinned_bytes, state.recent_peak_held_pinned_bytes)
    state.recent_peak_device_bytes = state.device_bytes
    state.recent_peak_pinned_bytes = state.pinned_bytes
    state.recent_peak_held_pinned_bytes = state.held_pinned_bytes
