"""Catch peers that hold different batches. Left alone, they would each compute a part of a different sequence."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lit_cp.comm.agreement import agree
from lit_cp.transforms.mesh import Mesh

_ADVICE = (
    "Ranks that share a sequence must be given the same batch. Let Lightning add the sampler, or build yours with "
    "DistributedSampler(dataset, **strategy.distributed_sampler_kwargs), and shard an IterableDataset by that rank "
    "too. Seed a random dataset, sampler or collator alike on those ranks, as seed_everything does."
)


def require_same_batch(batch: Any, mesh: Mesh) -> None:
    if mesh.peers.size() > 1:
        agree(mesh.peers, {"the operation": "reading a batch", **fingerprint(batch)}, _ADVICE)


def fingerprint(batch: Any) -> dict[str, str]:
    return dict(_leaves("batch", batch))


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
    elif isinstance(value, list | tuple) and not (value and isinstance(value[0], str | int | float)):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif isinstance(value, list | tuple | str | bytes | int | float):
        yield name, f"checksum {zlib.crc32(repr(value).encode()):08x}"
