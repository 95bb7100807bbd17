"""Keep attention's results under activation checkpointing, so that recomputation neither attends nor sends.

The first forward pass records each call's results, and recomputation takes them back in the same order. So the
checkpointed code must make the same attention calls both times.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

Results = tuple[Tensor, ...]

_thread = threading.local()  # the only way to reach an operator inside compiled code


def kept_or_computed(compute: Callable[[], Results]) -> Results:
    """Call `compute`, through the `Kept` that is recording or replaying on this thread, if there is one."""
    handler = getattr(_thread, "handler", None)
    return compute() if handler is None else handler(compute)


class Kept:
    """What attention returned in one run of some code, to be given back when that code is recomputed.

    Selective checkpointing does the same, but compiled code does not run under it.
    """

    def __init__(self) -> None:
        self._results: deque[Results] = deque()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for results in self._results for x in results)

    def recording(self) -> AbstractContextManager[None]:
        """A context in which each attention call's results are stored."""
        return _Through(self._record)

    def replaying(self) -> AbstractContextManager[None]:
        """A context in which they are given back. It works once: a second backward pass computes attention anew."""
        return _Through(self._replay, self._results.clear)

    def _record(self, compute: Callable[[], Results]) -> Results:
        out, *rest = results = compute()
        self._results.append((out.clone(), *(x.detach() for x in rest)))  # compiled code may write over the output
        return results

    def _replay(self, compute: Callable[[], Results]) -> Results:
        return self._results.popleft() if self._results else compute()


class _Through(AbstractContextManager[None]):
    """While it is open, this thread's attention goes through `handler`. It can be opened again."""

    def __init__(
        self, handler: Callable[[Callable[[], Results]], Results], closed: Callable[[], object] = tuple
    ) -> None:
        self._handler, self._closed = handler, closed

    def __enter__(self) -> None:
        self._outer, _thread.handler = getattr(_thread, "handler", None), self._handler

    def __exit__(self, *error: object) -> None:
        _thread.handler = self._outer
        self._closed()
