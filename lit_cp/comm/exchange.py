"""The one exchange: any tensors to any ranks of a group, packed into a single asynchronous all-to-all.

Ranks that are not named get splits of zero, so ring and Ulysses need no process groups of their own.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lit_cp.kernels import fp8

Shape = tuple[int, ...]


class Exchange:
    """Starts when it is made. `sends` and `shapes` are keyed by rank in the group; `like` gives dtype and device."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        sends: Mapping[int, Sequence[Tensor]],
        shapes: Mapping[int, Sequence[Shape]],
        like: Tensor,
        as_fp8: bool = False,
    ) -> None:
        self._shapes, self._dtype, self._as_fp8 = shapes, like.dtype, as_fp8
        sent_shapes = {rank: [x.shape for x in tensors] for rank, tensors in sends.items()}
        send_splits, receive_splits = (
            [sum(map(self._bytes, by_rank.get(rank, ()))) for rank in range(group.size())]
            for by_rank in (sent_shapes, shapes)
        )
        outbox = like.new_empty(sum(send_splits), dtype=torch.uint8)
        for rank, index, slot in self._slots(outbox, sent_shapes):
            x = sends[rank][index].detach()
            if not as_fp8:
                slot.view(like.dtype).view(x.shape).copy_(x)
            elif x.numel():
                fp8.encode(x, slot)
        self._inbox = like.new_empty(sum(receive_splits), dtype=torch.uint8)
        self._work = dist.all_to_all_single(self._inbox, outbox, receive_splits, send_splits, group, async_op=True)

    def wait(self) -> dict[int, list[Tensor]]:
        """What arrived, as views of the message unless it has to be decoded."""
        if self._as_fp8:
            empty = self._inbox.new_empty
            targets = {rank: [empty(s, dtype=self._dtype) for s in shapes] for rank, shapes in self._shapes.items()}
            self.wait_into(targets)
            return targets
        received: dict[int, list[Tensor]] = {rank: [] for rank in self._shapes}
        for rank, index, slot in self._arrived():
            received[rank].append(slot.view(self._dtype).view(self._shapes[rank][index]))
        return received

    def wait_into(self, targets: Mapping[int, Sequence[Tensor]], summed: Container[int] = ()) -> None:
        """Write what arrived into `targets`, or add it to those that `summed` numbers. Sums never travel as FP8."""
        for rank, index, slot in self._arrived():
            target = targets[rank][index]
            if not self._as_fp8:
                (target.add_ if index in summed else target.copy_)(slot.view(self._dtype).view(target.shape))
            elif target.numel():
                fp8.decode(slot, target)

    def _arrived(self) -> Iterator[tuple[int, int, Tensor]]:
        if self._work is not None:
            self._work.wait()
            self._work = None  # it holds the outgoing message
        return self._slots(self._inbox, self._shapes)

    def _bytes(self, shape: Shape) -> int:
        return fp8.encoded_bytes(shape) if self._as_fp8 else math.prod(shape) * self._dtype.itemsize

    def _slots(self, message: Tensor, shapes: Mapping[int, Sequence[Shape]]) -> Iterator[tuple[int, int, Tensor]]:
        start = 0
        for rank in sorted(shapes):
            for index, size in enumerate(map(self._bytes, shapes[rank])):
                yield rank, index, message[start : start + size]
                start += size
