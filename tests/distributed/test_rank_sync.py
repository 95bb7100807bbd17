"""An error on one rank reaches all of them, whatever it holds."""

import threading

import pytest
import torch.distributed as dist

from lit_cp.distributed.rank_sync import failing_together, on_first_rank
from tests import ranks


class NeedsTwoArguments(Exception):
    """It pickles, and then cannot be unpickled."""

    def __init__(self, what, why):
        super().__init__(f"{what} {why}")


def holding_a_lock():
    error = ValueError("the disk is full")
    error.lock = threading.Lock()
    return error


ERRORS = {
    "plain": lambda: ValueError("the disk is full"),
    "long": lambda: ValueError("the disk is full" + "." * 5000),
    "holding a lock": holding_a_lock,
    "needing two arguments": lambda: NeedsTwoArguments("the disk", "is full"),
}


def raised_on_this_rank():
    """The type that each error has here, when rank 0 raises it in each of the two ways."""
    kinds = []
    for make in ERRORS.values():

        def fail(make=make):
            raise make()

        with pytest.raises(Exception, match="the disk is full") as together, failing_together(dist.group.WORLD, "x"):
            if dist.get_rank() == 0:
                fail()
        with pytest.raises(together.type, match="the disk is full"):
            on_first_rank(dist.group.WORLD, fail)
        kinds.append(together.type)
    assert on_first_rank(dist.group.WORLD, lambda: f"from rank {dist.get_rank()}") == "from rank 0"
    return kinds


def test_an_error_that_cannot_be_pickled_still_reaches_every_rank():
    first, second = ranks.run(2, raised_on_this_rank)
    assert first == [ValueError, ValueError, ValueError, NeedsTwoArguments]
    assert second == [ValueError, ValueError, RuntimeError, RuntimeError]
