"""Choose a checkpoint to read. A damaged one is never used, and never passed over in silence.

Given `world`, all its ranks must call together: they get one answer, and share the work of checking it. If a running
job replaces a checkpoint meanwhile, they look again. If the storage refuses or fails, they raise: "there is no
checkpoint" is said only when it is known.
"""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch.distributed as dist

from lit_cp.checkpoint.archives import ChecksumError
from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    META,
    NO_MANIFEST,
    NOTHING_YET,
    PARTIAL,
    PREVIOUS,
    Checkpoint,
    CheckpointError,
    ReplacedError,
    blaming_the_right_thing,
    describe,
    find_damage,
)
from lit_cp.distributed.rank_sync import failing_together, gather_objects

T = TypeVar("T")
Choice = Callable[[list[Checkpoint]], list[Checkpoint]]  # returns those that may be used

_TRIES, _PAUSE = 10, 0.05  # to read a checkpoint that a running job keeps replacing, and the seconds between them
_LONG = 60.0  # seconds after which three tries are enough


def at(path: Location, world: dist.ProcessGroup | None = None) -> Checkpoint:
    """Return the checkpoint at `path`, or the one that a killed save had just moved aside. Raises if it is damaged."""
    return _until_undisturbed(partial(_at, path, world, check_on_read=False))


def newest(
    folders: Iterable[Location],
    world: dist.ProcessGroup | None = None,
    *,
    resumable: bool = False,
    job: str | None = None,
    among: Choice = list,
) -> Checkpoint | None:
    """Return the latest undamaged checkpoint under `folders`, or None if there is no checkpoint at all.

    With `resumable` it must hold optimizer state, and with `job` it must come from that job. Damaged ones that are
    newer are named in a warning. If all are damaged, it raises. `among` narrows the choice further, on rank 0.
    """

    def choose(found: list[Checkpoint]) -> list[Checkpoint]:
        found = [each for each in found if each.resumable or not resumable]
        # One whose manifest is lost has no job and no time. It may be the one that is wanted, so it is kept.
        wanted = among([each for each in found if job in (None, each.job) and each.saved_at is not None])
        return wanted + [each for each in found if each.saved_at is None]

    return _until_undisturbed(partial(_newest, list(folders), world, choose, check_on_read=False))


def fetch(
    source: Location, read: Callable[[Checkpoint], T], *, or_newest_under: bool = False, reads_weights: bool = True
) -> tuple[Checkpoint, T]:
    """Find the checkpoint at `source`, in one process, and return it with what `read` makes of it.

    `read` is called again if a running job replaces the checkpoint, so it must only read. At a URL, or without
    `reads_weights`, nothing else is fetched: the bytes are checked as they are read. With `or_newest_under`, `source`
    may also be a run's folder.
    """

    def attempt(check_on_read: bool) -> tuple[Checkpoint, T]:
        is_a_run = or_newest_under and _may_be_a_run(source)
        checkpoint = _under(source, check_on_read) if is_a_run else _at(source, None, check_on_read)
        with blaming_the_right_thing(checkpoint):
            return checkpoint, read(checkpoint)

    if not source.is_local or not reads_weights:
        with suppress(ChecksumError):  # checking in full will name the damage, and find any earlier checkpoint
            return _until_undisturbed(partial(attempt, True))
    return _until_undisturbed(partial(attempt, False))


def is_taken(path: Location) -> bool:
    """Whether anything is at `path`, other than the remains at a URL of a first save, or a removal, that was killed."""
    if not path.exists():
        return False
    if path.is_local or not path.is_dir():
        return True
    with suppress(FileNotFoundError):
        return (path / MANIFEST).read() != NOTHING_YET
    return True


def _until_undisturbed(attempt: Callable[[], T]) -> T:
    """Call `attempt` until no running job replaces a checkpoint under it, but not for ever.

    The second try begins just after a save. If that one and the next are too slow as well, a long download is given up.
    """
    start = time.monotonic()
    for tries in range(1, _TRIES):
        try:
            return attempt()
        except ReplacedError:
            if tries >= 3 and time.monotonic() - start > _LONG:
                raise
        time.sleep(_PAUSE)
    return attempt()


def _at(path: Location, world: dist.ProcessGroup | None, check_on_read: bool) -> Checkpoint:
    def look() -> Checkpoint | None:
        for place in (path, path + PREVIOUS, path):  # a running job may move it aside, and then finish
            checkpoint = describe(place) if place.exists() else None
            if checkpoint is not None:
                return checkpoint
        path.require_bucket()
        return None

    found = _as_the_first_rank_sees(look, world)
    if found is None:
        raise CheckpointError(f"There is no checkpoint at {path}. Give a .ckpt file or folder, or 'last'.")
    if found.damage == NO_MANIFEST:  # it was asked for by name, and the CRCs in its files can show that it is whole
        found = replace(found, damage=None)
    found = _checked(found, world, check_on_read)
    if found.damage:
        raise CheckpointError(
            f"{found.path} is damaged: {found.damage}. Use an earlier checkpoint, or restore this one."
        )
    return found


def _newest(
    folders: list[Location], world: dist.ProcessGroup | None, choose: Choice, check_on_read: bool
) -> Checkpoint | None:
    def look() -> list[Checkpoint]:
        paths = dict.fromkeys(path for folder in folders for path in _candidates(folder))
        if not paths:
            for folder in folders:
                folder.require_bucket()
        found = choose([each for each in map(describe, paths) if each is not None])
        # One whose manifest is lost has no time. It may be the newest, so it comes first, to be named.
        return sorted(found, key=lambda each: math.inf if each.saved_at is None else each.saved_at, reverse=True)

    damaged: list[str] = []
    for candidate in _as_the_first_rank_sees(look, world):
        checkpoint = _checked(candidate, world, check_on_read)
        if checkpoint.damage:
            damaged.append(f"{checkpoint.path} is damaged: {checkpoint.damage}.")
            continue
        if damaged and (world is None or world.rank() == 0):
            warnings.warn(f"{' '.join(damaged)} Using {checkpoint.path}, from step {checkpoint.step}.", stacklevel=2)
        return checkpoint
    if damaged:
        raise CheckpointError(
            f"{' '.join(damaged)} There is no complete checkpoint to use instead. Restore it, or to start again "
            "remove it or choose another folder."
        )
    return None


def _may_be_a_run(source: Location) -> bool:
    """Whether it is a folder, and not itself a checkpoint."""
    listing = source.listing() if source.is_dir() else {}
    if listing:
        return listing.keys().isdisjoint((META, MANIFEST))
    # An empty folder, or a checkpoint that a running job had moved aside just then.
    return source.is_dir() and not source.name.endswith(".ckpt")


def _under(run: Location, check_on_read: bool) -> Checkpoint:
    """Return the newest complete checkpoint under a run's folder."""
    for _ in range(2):  # a listing is not atomic, so one may miss both a new checkpoint and the one that it ousts
        if (found := _newest([run], None, list, check_on_read)) is not None:
            return found
    raise ValueError(f"There is no complete checkpoint under {run}. Give a run's folder, or a .ckpt in it.")


def _candidates(folder: Location) -> Iterator[Location]:
    """Yield the paths in a folder, at any depth, that may be checkpoints."""
    listing = folder.listing()
    if MANIFEST in listing:
        yield folder
        return
    for name, is_dir in listing.items():
        path = folder / name
        if name.removesuffix(PREVIOUS).endswith(".ckpt"):
            if not (path.is_link() and path.is_dir() and path.is_within(folder)):  # found under its own name
                yield path
        elif is_dir and not name.endswith(PARTIAL) and not _is_another_users(path):
            yield from _candidates(path)


def _is_another_users(folder: Location) -> bool:
    """Whether it is someone else's private folder on a disk, such as lost+found, where this user cannot have saved."""
    with suppress(FileNotFoundError):
        return folder.is_local and not os.access(folder.url, os.R_OK) and os.stat(folder.url).st_uid != os.geteuid()
    return False


def _as_the_first_rank_sees(look: Callable[[], T], world: dist.ProcessGroup | None) -> T:
    """Return rank 0's result of `look` on every rank. A network file system may show each rank something else."""
    if world is None:
        return look()
    with failing_together(world, "looking for a checkpoint"):
        found = look() if world.rank() == 0 else None
    return gather_objects(found, world)[0]


def _checked(checkpoint: Checkpoint, world: dist.ProcessGroup | None, check_on_read: bool) -> Checkpoint:
    """Return the checkpoint with any damage that its files show. Each rank checks some of them."""
    if checkpoint.format > FORMAT:
        raise CheckpointError(
            f"{checkpoint.path} has format version {checkpoint.format}, and this lit-cp reads up to {FORMAT}. "
            "Upgrade it."
        )
    if check_on_read and (checkpoint.checksums or not checkpoint.sharded):
        return replace(checkpoint, check_on_read=True)
    if world is None:
        return replace(checkpoint, damage=find_damage(checkpoint))
    damage, is_replaced = None, False
    with failing_together(world, "checking a checkpoint"):
        try:
            damage = find_damage(checkpoint, slice(world.rank(), None, world.size()))
        except ReplacedError:  # kept apart from other ranks' errors, so that all look again, or none
            is_replaced = True
    damages, replacements = zip(*gather_objects((damage, is_replaced), world))
    if any(replacements):
        raise ReplacedError.of(checkpoint.path)
    return replace(checkpoint, damage=next(filter(None, damages), None))
