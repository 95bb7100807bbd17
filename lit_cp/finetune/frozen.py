"""Keep the base model's frozen weights out of a LoRA run's checkpoints, and check them when they are needed again.

They are nearly all of the model, and its base's files hold them already. So a checkpoint lists them instead, each with
a checksum of its values. A weight is left out only while it still has the checksum with which it was loaded: one that
a callback has changed is saved like any other.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_cp.checkpoint.manifest import CheckpointError, Contents
from lit_cp.distributed.rank_sync import gather_objects
from lit_cp.parallel.fsdp import local_part
from lit_cp.parallel.full_tensors import as_dtensor
from lit_cp.weights.shards import held_indices

KEY = "frozen_weights"  # in a checkpoint: a `Reference`
_ODD = 0x2545F4914F6CDD1D  # any large odd number spreads indices over 64 bits
_NARROW = (torch.bfloat16, torch.float16)  # what `bf16-true` and `16-true` round the weights to

Checksums = dict[str, tuple[str, int]]  # each weight's dtype and checksum, by its name in the LightningModule


class Reference(TypedDict):
    """What a checkpoint holds in place of the weights that it leaves out."""

    base: str  # a hub id, or a folder's absolute path
    commit: str | None  # on the hub
    weights: Checksums
    rounded: NotRequired[list[Checksums]]  # of those in fp32, in each of the dtypes that a later run may load them in


class FrozenWeights:
    """The weights of one module that are still as its base model's files hold them.

    Under a sharding strategy every rank must call each method.

    Args:
        weights: those that were read from the base, by their names in the module, before anything can change them.
    """

    def __init__(self, base: str, commit: str | None, weights: Mapping[str, Tensor]) -> None:
        self._base = str(Path(base).absolute()) if base and Path(base).is_dir() else base
        self._commit = commit
        self._as_loaded = checksums(weights)
        wide = {name: x for name, x in weights.items() if _holds(x.dtype, torch.float32)}
        self._rounded = [checksums(wide, dict.fromkeys(wide, dtype)) for dtype in _NARROW]

    def leave_out(self, checkpoint: Contents) -> None:
        """Replace the weights that are unchanged by a reference to the base."""
        weights, as_loaded = checkpoint.get("state_dict", {}), self._as_loaded
        now = checksums({name: weights[name] for name in as_loaded if name in weights})
        if unchanged := {name: found for name, found in now.items() if found == as_loaded[name]}:
            checkpoint[KEY] = Reference(base=self._base, commit=self._commit, weights=unchanged, rounded=self._rounded)
            for name in unchanged:
                del weights[name]

    def require_same(self, reference: Reference, weights: Mapping[str, Tensor]) -> None:
        """Refuse a module whose base is not the one that a checkpoint refers to."""
        if (name := first_changed(_comparable(reference, weights), weights)) is not None:
            was = "" if reference["base"] == self._base else f", {reference['base']},"
            commit = reference["commit"]
            fix = (
                f"Pass --model.revision {commit}" if commit else "Restore that model, or name a copy with --model.name"
            )
            raise CheckpointError(
                f"The checkpoint holds an adapter without its base model{was} and {self._base} is not the model that "
                f"it was trained on: {name} differs. {fix}."
            )


def find_base(checkpoint: Contents, name: str) -> str:
    """Return the base model's name, or its absolute path if the name is relative to another working directory."""
    known = checkpoint[KEY]["base"] if KEY in checkpoint else name
    return known if not Path(name).exists() and Path(known).is_absolute() and Path(known).is_dir() else name


def _comparable(reference: Reference, weights: Mapping[str, Tensor]) -> Checksums:
    """Choose for each weight a checksum in a dtype that it still holds exactly, or refuse it."""
    chosen = {}
    for name, (trained_in, _) in reference["weights"].items():
        if name not in weights:
            continue
        known = [each[name] for each in (reference["weights"], *reference.get("rounded", ())) if name in each]
        usable = [(dtype, total) for dtype, total in known if _holds(weights[name].dtype, getattr(torch, dtype))]
        if not usable:
            raise CheckpointError(
                f"The run trained on a base model in {trained_in}, which cannot be checked in {weights[name].dtype}. "
                "Use the run's precision or a mixed one, or merge the run with `lit-cp export` and name that folder."
            )
        chosen[name] = usable[0]
    return chosen


def first_changed(expected: Checksums, weights: Mapping[str, Tensor]) -> str | None:
    """Name the first weight that does not have its expected checksum, if any."""
    dtypes = {name: getattr(torch, dtype) for name, (dtype, _) in expected.items()}
    found = checksums({name: weights[name] for name in expected}, dtypes)
    return next((name for name in found if found[name][1] != expected[name][1]), None)


def _holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    return torch.promote_types(dtype, other) == dtype


@torch.no_grad()
def checksums(weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype] | None = None) -> Checksums:
    """Return each tensor's checksum, after rounding it to `dtypes`. Any sharding of it gives the same one."""
    if not weights:
        return {}
    dtypes = dtypes or {name: x.dtype for name, x in weights.items()}
    is_sharded = any(isinstance(x, DTensor) for x in weights.values())
    sums = []
    for name, x in weights.items():
        total = _checksum_of_shard(as_dtensor(x), dtypes[name])
        sums.append(total if not is_sharded or _counts_here(x) else torch.zeros_like(total))
    own = torch.stack([total.to(sums[0].device) for total in sums]).tolist()
    by_rank = gather_objects(own, dist.group.WORLD) if is_sharded else [own]  # type: ignore[arg-type]
    totals = (sum(each) % 2**64 for each in zip(*by_rank))
    return {name: (str(dtypes[name]).removeprefix("torch."), total) for name, total in zip(weights, totals)}


def _checksum_of_shard(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum the bit patterns of this rank's values modulo 2⁶⁴, each times a hash of its index along each dimension.

    A hash of the bytes would depend on the sharding. A plain sum would miss rows that have changed places.
    """
    bits = local_part(x).to(dtype).float().view(torch.int32)
    total = bits.sum(dtype=torch.int64) if bits.ndim == 0 else bits.new_zeros((), dtype=torch.int64)
    for dim in range(x.ndim if bits.numel() else 0):
        others = [other for other in range(x.ndim) if other != dim]
        sums = bits.sum(others, dtype=torch.int64) if others else bits.long()
        hashes = (held_indices(x, dim) + 1 + (dim << 32)) * _ODD
        total += (sums * ((hashes ^ (hashes >> 29)) | 1).to(sums.device)).sum()
    return total


def _counts_here(x: Tensor) -> bool:
    """Whether this is the first of the ranks that hold the same part of `x`."""
    if not isinstance(x, DTensor):
        return dist.get_rank() == 0
    mesh = as_dtensor(x).device_mesh  # type: ignore[attr-defined]
    is_first_copy = all(at == 0 for at, place in zip(mesh.get_coordinate(), x.placements) if place.is_replicate())
    # Of a weight that tensor parallelism leaves whole, each tensor rank has a copy on a mesh of its own.
    return is_first_copy and 0 in mesh.mesh
