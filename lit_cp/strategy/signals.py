"""Note that a signal came. Nothing more is safe in a handler: the process may be inside a collective.

This module imports nothing slow, since it has to be listening while torch loads.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

received: set[int] = set()


def listen_under_slurm() -> None:
    """From now on USR1, which would end the process, is noted for the next `fit`."""
    if "SLURM_JOB_ID" in os.environ and _on_main_thread() and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        _listen(signal.SIGUSR1)


@contextmanager
def listening(numbers: Iterable[int]) -> Iterator[None]:
    previous = {number: _listen(number) for number in set(numbers)} if _on_main_thread() else {}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        received.difference_update(previous)


def outlast_sigterm(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """For a DataLoader's workers. A job's SIGTERM reaches them too, and their death would stop it before it saves."""

    def obey_the_parent_alone() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_the_parent_alone, daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _listen(number: int) -> Any:
    listener = os.getpid()

    def note(number: int, frame: object) -> None:
        received.add(number)
        if os.getpid() != listener and number == signal.SIGTERM:  # a forked helper, which its parent may want gone
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    previous = signal.signal(number, note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])  # a launcher may have held it back until now
    return previous


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
