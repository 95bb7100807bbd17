"""Refuse peers whose losses differ.

The problem. Each peer runs the whole `training_step`, and backward gives it the gradient for its own tokens. If a
reward or a weight in the loss differs between them, the parts add up to the gradient of no loss at all.

The idea. Peers that agree have the same loss, so they compare that. It is not always enough: an on-policy loss with
centred advantages is 0 whatever the rewards. So they also compare the gradient where it leaves the user's code, which
is at the last `autograd.Function` of the forward pass, since each of lit_cp's collectives is one.

The values ride on rank syncs that are sent anyway. On a CPU they go with the next one. On a GPU they are copied to the
host in the background, and go with the first sync after their optimizer step, by when the check for NaN has waited for
the device. So the error may come one update late. A save starts with a sync, and so writes nothing of that update.

What must stay true. Which values a message carries never depends on timing, so that all peers send the same ones.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_cp.compat.autograd_graph import latest_custom_node
from lit_cp.distributed.rank_sync import RanksDisagreeError
from lit_cp.models.digests import projection
from lit_cp.models.parallelize import parallelized
from lit_cp.parallel.mesh import Mesh
from lit_cp.strategy.host_copies import HostCopy
from lit_cp.strategy.rank_dependence import asks_for_rank

_MOST_SENT = 12  # values of each kind, so that a message fits a rank sync's record; more are added up
_MOST_NODES = 100  # of the user's own arithmetic, between the model and the loss
_ADVICE = (
    "Each computes a part of one gradient, so all that enters the loss, such as rewards, weights or noise, must be "
    "equal on them. Draw it from torch's, NumPy's or Python's global generator, which they share, or broadcast it from "
    "the first rank of strategy.mesh.peers."
)


class Report(NamedTuple):
    """What one rank's backward passes have started from, since its last report."""

    losses: list[float]
    gradients: list[float]  # a weighted sum of each
    norms: list[float]  # of those gradients
    tolerance: float  # the relative difference that rounding explains
    is_local: bool  # the user's code shards the work itself, so a context rank may have a loss of its own


class PeerLosses:
    """Holds the losses that peers have not compared yet."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._losses: list[HostCopy] = []
        self._gradients: list[HostCopy] = []  # the `projection` of each
        self._is_due = False
        self._tolerance = 0.0
        self._is_local = False

    def add(self, loss: Tensor, precision: str, is_local: bool) -> None:
        """Note a loss that backward is about to start from. It does not wait for the device."""
        if self._mesh.peers.size() == 1:
            return
        if isinstance(loss, DTensor):
            if not all(place.is_replicate() for place in loss.placements):
                return
            loss = loss.to_local()
        self._losses.append(HostCopy(loss.detach().sum(dtype=torch.float64)))
        self._is_due = not loss.is_cuda
        self._tolerance = max(self._tolerance, _tolerance(loss, precision))
        self._is_local |= is_local
        if not is_local and (node := latest_custom_node(loss, _MOST_NODES)) is not None:
            node.register_prehook(self._add_gradient)

    def _add_gradient(self, gradients: Sequence[Tensor | None]) -> None:
        """A scalar's gradient is only a weight of the loss, which the loss itself shows."""
        found = [x for x in gradients if type(x) is Tensor and x.is_floating_point() and x.layout == torch.strided]
        if sum(x.numel() for x in found) > 1:
            self._gradients.append(HostCopy(projection(found)))

    def make_due(self) -> None:
        """Send the values so far with the next sync. Call it when the host has waited for the device, or may."""
        self._is_due = True

    def report(self) -> Report | None:
        """Take the values that are due, for a sync of the widest group."""
        if not (self._is_due and (self._losses or self._gradients)):
            return None
        losses = [float(loss.result()) for loss in self._losses]
        sums, norms = ([float(each.result()[index]) for each in self._gradients] for index in (0, 1))
        self._losses, self._gradients = [], []
        return Report(_folded(losses), _folded(sums), _folded(norms), self._tolerance, self._is_local)

    def error(self, reports: Sequence[Report | None], ranks: Sequence[int]) -> RanksDisagreeError | None:
        """The error to raise if the report of any of these ranks differs from that of its first peer."""
        peers, tensor_ranks = self._mesh.peers.size(), self._mesh.degrees.tensor
        for index, report in enumerate(reports):
            first = index - index % (tensor_ranks if report is not None and report.is_local else peers)
            if (expected := reports[first]) is None or report is None:
                continue
            if found := _difference(expected, report, ranks[first], ranks[index]):
                return RanksDisagreeError(f"Ranks that share a sequence computed different losses: {found}. {_ADVICE}")
        return None


def _folded(values: list[float]) -> list[float]:
    return [sum(values[start::_MOST_SENT]) for start in range(min(len(values), _MOST_SENT))]


def _difference(first: Report, other: Report, first_rank: int, other_rank: int) -> str | None:
    """How two reports differ by more than rounding explains, if they do. NaN is left to its own check."""
    for a, b in zip(first.losses, other.losses):
        # The constant is for a loss near 0, in which larger terms cancel.
        if abs(a - b) > other.tolerance * (max(abs(a), abs(b)) + 0.01):
            return f"rank {first_rank} has {a:.7g}, rank {other_rank} has {b:.7g}"
    for a, b, *norms in zip(first.gradients, other.gradients, first.norms, other.norms):
        if abs(a - b) > other.tolerance * max(norms):
            return f"those of ranks {first_rank} and {other_rank} have one value, but not one gradient"
    return None


def _tolerance(loss: Tensor, precision: str) -> float:
    """Peers repeat the same arithmetic, but a GPU may add in another order, or choose another kernel."""
    if "16" in precision or loss.element_size() < 4:
        return 2**-6
    return 2**-9 if loss.is_cuda else 1e-4  # a GPU may multiply in TF32


class LocalLosses:
    """Tells whether a sharded module's context ranks are meant to have different losses, which FSDP then averages.

    They may be if lit_cp leaves some or all of the module's work unsharded, since the user's code may have divided it.
    Inputs that differ only by accident have the same effect, so more evidence is needed.
    """

    def __init__(self) -> None:
        self._can_differ: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()

    def __call__(self, module: nn.Module) -> bool:
        sharded = parallelized(module)
        assert sharded is not None
        if sharded.mesh.group.has_layouts:
            return True
        if not sharded.user_shards():
            return False
        if module not in self._can_differ:
            parts = list(module.modules())
            has_dropout = any(isinstance(part, nn.Dropout) and part.p for part in parts)  # a mask for each rank
            holds_rank = any(name.endswith(("rank", "group")) for part in parts for name in vars(part))
            self._can_differ[module] = has_dropout or holds_rank or asks_for_rank(parts) is not None
        return self._can_differ[module]
