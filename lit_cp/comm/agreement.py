"""Check that ranks are about to do the same thing, so that a mismatch is an error and not a hang.

All of it runs on the host, over gloo, and so never waits for a GPU.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lit_cp.comm.groups import host_group


class RanksDisagreeError(ValueError):
    """Raised on every rank of a group at once."""


def gather_objects(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=host_group(group))
    return values


def start_agreement(
    group: dist.ProcessGroup, facts: Mapping[str, Any], advice: str, vote: int = 0
) -> Callable[[], int]:
    """Start comparing `facts`. The result finishes, raises if they differ, and returns the largest `vote`.

    Every agreement is one message of the same size, so ranks that reach different ones find that out too.
    """
    if group.size() == 1:
        return lambda: vote
    digest = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())
    extremes = torch.tensor([digest, -digest, int(vote)], device="cpu")
    work = dist.all_reduce(extremes, dist.ReduceOp.MAX, group=host_group(group), async_op=True)

    def finish() -> int:
        try:
            work.wait()
        except RuntimeError as error:
            error.add_note(f"Rank {dist.get_rank()} was waiting for the other ranks at: {next(iter(facts.values()))}.")
            raise
        highest, negated_lowest, largest_vote = extremes.tolist()
        if highest != -negated_lowest:
            ranks = dist.get_process_group_ranks(group)
            raise RanksDisagreeError(f"{describe_difference(dict(zip(ranks, gather_objects(facts, group))))} {advice}")
        return largest_vote

    return finish


def agree(group: dist.ProcessGroup, facts: Mapping[str, Any], advice: str, vote: int = 0) -> int:
    """The first fact names the operation."""
    return start_agreement(group, facts, advice, vote)()


def describe_difference(facts_by_rank: Mapping[int, Mapping[str, Any]]) -> str:
    (first_rank, first), *others = facts_by_rank.items()
    rank, other = next((rank, facts) for rank, facts in others if repr(facts) != repr(first))
    name = next((name for name in {**first, **other} if repr(first.get(name)) != repr(other.get(name))), None)
    mine, theirs = (list(first), list(other)) if name is None else (first.get(name), other.get(name))
    if isinstance(mine, tuple) and isinstance(theirs, tuple) and max(len(mine), len(theirs)) > 8:
        at = next((i for i, (a, b) in enumerate(zip(mine, theirs)) if a != b), min(len(mine), len(theirs)))
        name, mine, theirs = f"{name}, from entry {at} on", mine[at : at + 4], theirs[at : at + 4]
    return (
        f"Ranks disagree on {name or 'the order of entries'}: rank {first_rank} has {mine}, rank {rank} has {theirs}."
    )


def brief(error: BaseException) -> str:
    """One line, for a verdict that ranks pass to each other."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:160]}"


@contextmanager
def failing_together(group: dist.ProcessGroup, operation: str) -> Iterator[None]:
    """If the body raises on any rank, raise on all of them."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    if agree(group, {"the operation": operation}, "Every rank must get here together.", vote=error is not None):
        first = next(other for other in gather_objects(error, group) if other is not None)
        raise error or first
