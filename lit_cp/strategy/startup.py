"""Carry one rank's error in set-up to the others, which would otherwise wait in a collective until it timed out.

Before each collective of Lightning's set-up, the ranks meet in a gloo group that is used for nothing else. So a rank
that fails, wherever it is, can join the next meeting without knowing which one that is.
"""

import pickle
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lit_cp.distributed.rank_sync import RanksDisagreeError, portable_error

ALL_RANKS = "needs every rank, and so cannot be under `if trainer.is_global_zero`, `@rank_zero_only` or the like"
ADVICE = "Do it on every rank, and let only the first print or write the result."
_ERROR = "error"  # the key of a pickled error in the group's store
_FAREWELL = timedelta(seconds=5)  # how long a rank that has failed waits for the others to hear of it


class Startup:
    """The meetings of one run's set-up, as a context manager that all ranks enter together.

    An error that leaves the `with` block is passed to the other ranks. After `end`, or on one rank, it does nothing.
    """

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._group: dist.ProcessGroup | None = None

    def __enter__(self) -> None:
        if dist.get_world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._group is not None and isinstance(error, Exception):
            with suppress(RuntimeError):  # the others are gone, or busy; the store tells them when they come
                self._group.get_group_store().set(_ERROR, _pickled_for_others(error))  # type: ignore[arg-type]
                _vote(self._group, [True, False], _FAREWELL)
        self._close()

    def meet(self, to_use_the_model: bool = False) -> None:
        """Wait for all ranks, and raise the error of any that has failed.

        A rank that is about to use the sharded model says so. Either all ranks do, or none: anything else is an error.
        """
        if self._group is None:
            return
        store = self._group.get_group_store()
        try:
            failures, callers = _vote(self._group, [False, to_use_the_model], self._timeout)
            if not failures and callers in (0, self._group.size()):
                return
            error: Exception = RuntimeError("Another rank failed in set-up. Its own output gives the cause.")
            if not failures:
                error = RanksDisagreeError(f"{callers} rank(s) used the sharded model, which {ALL_RANKS}. {ADVICE}")
        except RuntimeError as broken:
            error = broken
        with suppress(RuntimeError):  # the store ends with rank 0
            if store.check([_ERROR]):
                error = pickle.loads(store.get(_ERROR))
        self._close()
        raise error

    def end(self) -> None:
        """Meet for the last time. From then on a failed rank is noticed by the collective that it misses."""
        self.meet()
        self._close()

    def _close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def _vote(group: dist.ProcessGroup, answers: list[bool], timeout: timedelta) -> list[int]:
    """Count, for each of `answers`, the ranks that say True."""
    counts, options = torch.tensor(answers, dtype=torch.long, device="cpu"), dist.AllreduceOptions()
    options.timeout = timeout
    group.allreduce([counts], options).wait()
    return counts.tolist()


def _pickled_for_others(error: Exception) -> bytes:
    copy = portable_error(error)
    copy.add_note(f"lit_cp: this happened on rank {dist.get_rank()}, in set-up.")
    return pickle.dumps(copy)
