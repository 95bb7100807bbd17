"""Catch peers that hold different batches. Left alone, they would each compute a part of a different sequence.

Peers are the context- and tensor-parallel ranks of one data-parallel replica. They compare one checksum of the
batch, inside a rank sync. Only if it differs do they exchange the fingerprints, to name the tensor in the error.
"""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lit_cp.distributed.rank_sync import (
    Facts,
    RanksDisagreeError,
    checksum,
    describe_difference,
    gather_objects,
    start_agreement,
)
from lit_cp.parallel.mesh import Mesh

T = TypeVar("T")
Fingerprint = dict[str, str]  # the shape and checksum of each tensor in a batch, by its name

_ADVICE = (
    "Ranks that share a sequence must be given the same batch. Let Lightning add the sampler, or build yours with "
    "DistributedSampler(dataset, **strategy.distributed_sampler_kwargs), and shard an IterableDataset by that rank "
    "too. Seed a random dataset, sampler or collator alike on those ranks, as seed_everything does."
)


def require_same_batch(batch: Any, mesh: Mesh) -> None:
    """Raise on all of this rank's peers if they hold different batches."""
    if mesh.peers.size() > 1:
        gather_among_peers(mesh, fingerprint(batch), None)


def gather_among_peers(mesh: Mesh, batch: Fingerprint, value: T) -> list[T]:
    """Compare the peers' batches, and return each one's `value`, in one message."""
    facts, advice = {"the operation": "reading a batch"}, "Ranks that share a sequence must make the same calls."
    return agree_with_batches(mesh.peers, mesh.peers.size(), facts, advice, batch, value)


def agree_with_batches(
    group: dist.ProcessGroup,
    peers: int,
    facts: Facts,
    advice: str,
    batch: Fingerprint,
    value: T,
    if_late: str | None = None,
) -> list[T]:
    """An agreement on `facts` that also compares batches, and returns each rank's `value`.

    Each run of `peers` consecutive ranks of the group must hold one batch. If any does not, all ranks raise.
    """
    reports = start_agreement(group, facts, advice, (checksum(batch), value), if_late)()
    checksums = [found for found, _ in reports]
    if (first := first_difference(checksums, peers)) is not None:
        by_rank = [*zip(dist.get_process_group_ranks(group), gather_objects(batch, group))]
        raise RanksDisagreeError(f"{describe_difference(dict(by_rank[first : first + peers]))} {_ADVICE}")
    return [theirs for _, theirs in reports]


def first_difference(values: Sequence[object], peers: int) -> int | None:
    """Where the first run of `peers` consecutive values starts that are not all equal, if any."""
    return next((at for at in range(0, len(values), peers) if len(set(values[at : at + peers])) > 1), None)


def fingerprint(batch: Any, name: str = "batch") -> Fingerprint:
    """Checksum the tensors, arrays, strings and numbers in a nested batch. Tensors are copied to the host."""
    return dict(_leaves(name, batch))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")  # contiguous() keeps a lone value's stride
        flat.view(value.shape).copy_(value.detach())
        data = flat.view(torch.uint8).numpy()
        yield name, f"shape {list(value.shape)} with checksum {zlib.crc32(data):08x}"  # type: ignore[arg-type]
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield name, f"shape {list(value.shape)} with checksum {zlib.crc32(value.tobytes()):08x}"
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        fields = (
            value if isinstance(value, Mapping) else {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        )
        for key in sorted(fields, key=str):
            yield from _leaves(f"{name}[{key!r}]", fields[key])
    elif isinstance(value, list | tuple) and not (value and all(isinstance(x, str | int | float) for x in value)):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif isinstance(value, list | tuple | str | bytes | int | float):
        yield name, f"checksum {zlib.crc32(repr(value).encode()):08x}"
