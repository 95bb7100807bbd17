"""How attention's launches fill an H100, from the real plans for Llama-8B at 128K tokens on eight ranks.

It needs no GPU. Each SM takes one block of 128 rows of one head at a time, longest first, and a launch lasts until its
last block is done. Padding counts as idle time. Backward weighs 2.5 times as much as forward. The kernels are those of
a default install: cuDNN, and torch's flash kernel for what it leaves.
"""

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import torch
from common import print_table

from lit_cp.context.ring import rows_a_step
from lit_cp.kernels import occupancy
from lit_cp.kernels.choose import Ranking
from lit_cp.kernels.cudnn import CudnnKernel
from lit_cp.kernels.cudnn_tiles import padded_shape
from lit_cp.kernels.torch_flash import TorchFlashKernel
from lit_cp.plan import heads as head_plan
from lit_cp.plan.mask import Mask
from lit_cp.plan.schedule import Call, plan
from lit_cp.plan.segments import CAUSAL

SMS, RANKS, HEADS, KV_HEADS, TOKENS = 132, 8, 32, 8, 131072
WAVE_ROWS = SMS * occupancy.BLOCK_ROWS
BACKWARD_WEIGHT = 2.5


class Launch(NamedTuple):
    call: Call
    heads: int
    on_cudnn: bool

    @property
    def pairs(self) -> int:
        return self.heads * sum(segment.pairs for segment in self.call.segments())

    def duration(self, backward: bool) -> int:
        """In the pairs that one SM computes in that time. Forward's blocks are of queries, and backward's of keys."""
        shapes = [padded_shape(self.call)] if self.on_cudnn else [(len(s.q), len(s.k)) for s in self.call.segments()]
        lengths = []
        for rows, others in (shape[::-1] if backward else shape for shape in shapes):
            stops = range(occupancy.BLOCK_ROWS, rows + occupancy.BLOCK_ROWS, occupancy.BLOCK_ROWS)
            lengths += [min(stop, others) if self.call.window == CAUSAL else others for stop in stops]
        busy_until = [0] * SMS
        for length in sorted(lengths * self.heads, reverse=True):
            heapq.heapreplace(busy_until, busy_until[0] + length)
        return max(busy_until) * occupancy.BLOCK_ROWS


class Figures(NamedTuple):
    launches: int  # in one layer and pass, on the rank with most
    full: float  # the share of the SMs' time that goes to visible pairs
    on_cudnn: float  # the share of those pairs that cuDNN computes


def launches_of(lengths: Sequence[int], ulysses_size: int, ring_rank: int) -> Iterator[Launch]:
    mask, ring_size = Mask.of(tuple(accumulate(lengths, initial=0))), RANKS // ulysses_size
    mine = plan(mask, mask, ring_size, ring_rank, rows_a_step("cuda"))
    heads_by_stage = [HEADS]
    if ulysses_size > 1:
        count = head_plan.stage_count(HEADS // ulysses_size, mine.mean_tokens, mine.mean_keys, WAVE_ROWS)
        heads_by_stage = [len(s[0].q) for s in head_plan.stages(HEADS, KV_HEADS, ulysses_size, count, ring_size > 1)]
    ranking = Ranking.fixed([CudnnKernel(), TorchFlashKernel()])
    for heads in heads_by_stage:
        for call in (*mine.before, *mine.after, *(call for step in mine.steps for call in step.calls)):
            with mock.patch.object(occupancy, "wave_rows", lambda device: WAVE_ROWS):
                divided = list(ranking.launches(call, torch.empty(0, heads, 128)))
            yield from (Launch(piece, heads, kernel.name == "cudnn") for kernel, piece in divided)


def figures(lengths: Sequence[int], ulysses_size: int) -> Figures:
    by_rank = [list(launches_of(lengths, ulysses_size, rank)) for rank in range(RANKS // ulysses_size)]
    launches = [launch for own in by_rank for launch in own]
    pairs = sum(launch.pairs for launch in launches)
    time = sum(launch.duration(False) + BACKWARD_WEIGHT * launch.duration(True) for launch in launches)
    on_cudnn = sum(launch.pairs for launch in launches if launch.on_cudnn)
    return Figures(max(map(len, by_rank)), (1 + BACKWARD_WEIGHT) * pairs / (SMS * time), on_cudnn / pairs)


def packed(draw_length: Callable[[], int]) -> list[int]:
    """Documents that fill a sequence. The last is cut."""
    lengths: list[int] = []
    while (room := TOKENS - sum(lengths)) > 0:
        lengths.append(min(draw_length(), room))
    return lengths


WORKLOADS: dict[str, Callable[[random.Random], list[int]]] = {
    "one document of 130,000": lambda rng: [130_000],
    "one document of 64K to 128K": lambda rng: [rng.randint(TOKENS // 2, TOKENS)],
    "books of 20 to 60K": lambda rng: packed(lambda: rng.randint(20_000, 60_000)),
    "web pages": lambda rng: packed(lambda: int(rng.lognormvariate(7, 1.3)) + 1),
}


def main(draws: int = 20) -> None:
    table = []
    for name, draw in WORKLOADS.items():
        for ulysses_size, mode in ((RANKS, "Ulysses 8"), (1, "ring 8")):
            launches, full, on_cudnn = zip(*(figures(draw(random.Random(s)), ulysses_size) for s in range(draws)))
            shares = (f"{sum(values) / draws:.0%} / {min(values):.0%}" for values in (full, on_cudnn))
            table.append((name, mode, max(launches), *shares))
    print_table(["Documents", "Mode", "Most launches", "SMs full, mean / least", "On cuDNN, mean / least"], table)


if __name__ == "__main__":
    main()
