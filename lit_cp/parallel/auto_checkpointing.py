"""`activation_checkpointing="auto"`: recompute, and then offload, only as many layers as memory demands."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor

from lit_cp.parallel.dry_run import Call, Together, dry_run
from lit_cp.parallel.fsdp import local_part
from lit_cp.parallel.model_spec import Block, Stack
from lit_cp.parallel.options import Keep

_WIDTHS = 8  # a layer is tiled unless this many copies of all that its matrices make would fit
_SIZES_AN_OCTAVE = 4  # a layer is measured again once its input is this much larger or smaller

_WORDS = {
    Keep.ALL: "keep everything",
    Keep.ATTENTION: "recompute all but attention",
    Keep.INPUT: "recompute everything",
    Keep.ON_HOST: "recompute from host memory",
}


class Cost(NamedTuple):
    """The bytes that a layer holds on the device between the passes, for each rung of the ladder."""

    all: float
    attention: float
    input: float
    on_host: float = 0.0


LADDER = (Keep.ALL, Keep.ATTENTION, Keep.INPUT, Keep.ON_HOST)


def plan(costs: Sequence[Cost], room: float, can_offload: bool) -> list[Keep]:
    """Take layers down the ladder, a rung at a time and first layers first, until they fit.

    The first layers are the ones to recompute: backward reaches them last, when the others' memory is free.
    """
    room -= 2 * max(cost.all for cost in costs)  # for the layer in backward, and its gradients
    rungs, total = [0] * len(costs), sum(cost.all for cost in costs)
    for rung, layer in product(range(1, len(LADDER) - (not can_offload)), range(len(costs))):
        if total <= room:
            break
        total += costs[layer][rung] - costs[layer][rungs[layer]]
        rungs[layer] = rung
    return [LADDER[rung] for rung in rungs]


class Demand(NamedTuple):
    """What the ranks that hold a batch have told each other of a forward pass."""

    own_rows: int
    most_rows: int
    least_room: float
    ulysses_sizes: frozenset[int]


class SharedFreeMemory:
    """This rank's free memory, and what the ranks have told each other, so that no further message is needed."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read
        self.demand: Demand | None = None  # of the pass that is starting; set on all its ranks, or on none

    def __call__(self) -> float:
        return self._read()


class AutoCheckpointing:
    """Plans each pass through one stack of layers, alike on the ranks that hold the batch."""

    def __init__(
        self,
        stack: Stack,
        room: Callable[[], float],
        can_offload: bool,
        together: Together,
        say: Callable[[str], None],
    ) -> None:
        self._stack, self._read_room, self._can_offload = stack, room, can_offload
        self._together, self._say = together, say
        self._costs: dict[tuple[object, ...], tuple[int, Cost]] = {}  # with the size of the input that was measured
        self._last, self._said = len(stack), -1
        self._plan: list[Keep] = []

    def enter(self, index: int, call: Call) -> bool:
        """Note that this layer is about to run. Returns whether the pass is so large that it needs tiles."""
        if index <= self._last:  # a new pass
            size, self._room, ulysses_sizes = self._on_all_ranks(call)
            self._size, self._first, self._plan = max(size, 1), index, []
            widest = max(block.width for block in self._stack) / call.hidden.shape[-1]
            self._tight = _WIDTHS * widest * self._size > self._room
            octave = round(math.log2(self._size) * _SIZES_AN_OCTAVE)
            self._case = (octave, self._tight, call.module.training, ulysses_sizes)
        self._last = index
        return self._tight

    def _on_all_ranks(self, call: Call) -> tuple[int, float, frozenset[int]]:
        """The bytes of the largest input to this layer, the least room, and the Ulysses sizes."""
        room = self._read_room
        if isinstance(room, SharedFreeMemory) and (demand := room.demand) is not None:
            room.demand = None  # a later stack has less room, and asks anew
            return call.hidden.nbytes * demand.most_rows // demand.own_rows, demand.least_room, demand.ulysses_sizes
        sizes, rooms, ulysses_sizes = zip(*self._together((call.hidden.nbytes, room(), call.ulysses_size)))
        return max(sizes), min(rooms), frozenset(ulysses_sizes)

    def keep(self, index: int, call: Call, run: Callable[..., Any]) -> Keep:
        """What this layer keeps. `run` runs it, as it will be run."""
        block = self._stack[index]
        if (block.kind, *self._case) not in self._costs:
            measured = Cost(*map(max, zip(*self._together(measure(call, run)))))
            self._costs[block.kind, *self._case] = self._size, measured
            self._replan(index)
        elif not self._plan:
            self._replan(index)
        if index == len(self._stack) - 1:
            self._announce()
        return self._plan[index - self._first]

    def _replan(self, index: int) -> None:
        """From `index` on. A kind of layer that has not run yet is taken to cost what this one does."""
        costs = [self._cost(block) or self._cost(self._stack[index]) for block in self._stack[self._first :]]
        done = self._plan[: index - self._first]
        spent = sum(cost[LADDER.index(keep)] for cost, keep in zip(costs, done))
        self._plan = done + plan(costs[len(done) :], self._room - spent, self._can_offload)

    def _cost(self, block: Block) -> Any:
        size, cost = self._costs.get((block.kind, *self._case), (0, None))
        return cost and Cost(*(part * max(self._size / size, 1) for part in cost))

    def _announce(self) -> None:
        """The first plan, and each that goes a tenth further than any before it."""
        depth = sum(map(LADDER.index, self._plan))
        if self._said < 0 or depth > 1.1 * self._said:
            self._said, counts = depth, Counter(self._plan)
            chosen = ", ".join(f"{counts[keep]} {_WORDS[keep]}" for keep in LADDER if counts[keep])
            self._say(
                f"activation checkpointing: of {len(self._plan)} layers, {chosen}; "
                f"{max(self._room, 0) / 1e9:,.1f} GB is free for activations"
            )


def measure(call: Call, run: Callable[..., Any]) -> Cost:
    """Run the layer, and add up the memory that it saves for backward."""
    seen = WeakSet(local_part(x).untyped_storage() for x in (*call.module.parameters(), *call.module.buffers()))
    total = 0

    def count(x: Tensor) -> None:
        nonlocal total
        if (storage := local_part(x).untyped_storage()) not in seen:
            seen.add(storage)
            total += storage.nbytes()

    with dry_run(call.module, call.hidden.device, count) as attention:
        call.copy().to(run)
    return Cost(total, min(call.hidden.nbytes + attention.nbytes, total), min(call.hidden.nbytes, total))
