"""The one exchange: any tensors to any ranks, packed into one asynchronous message for each."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from lit_cp.kernels import fp8

Shape = tuple[int, ...]
Sizes = Mapping[int, int]  # the bytes for each rank, in the order in which they lie in a message
# Starts to send an outbox and to fill an inbox. The result waits until both are done.
Post = Callable[[Tensor, Sizes, Tensor, Sizes], Callable[[], object]]


def nowhere(outbox: Tensor, sent: Sizes, inbox: Tensor, arriving: Sizes) -> Callable[[], object]:
    """The post of a rank that has no peers."""
    return lambda: None


@dataclass(frozen=True)
class ToAll:
    """An all-to-all, which every rank of the group must join."""

    group: dist.ProcessGroup

    def __call__(self, outbox: Tensor, sent: Sizes, inbox: Tensor, arriving: Sizes) -> Callable[[], object]:
        in_splits, out_splits = (
            [sizes.get(rank, 0) for rank in range(self.group.size())] for sizes in (arriving, sent)
        )
        return dist.all_to_all_single(inbox, outbox, in_splits, out_splits, self.group, async_op=True).wait


@dataclass(frozen=True)
class ToPeers:
    """A message for each rank that gets any bytes, and none for the others. `ranks` has their numbers in the job."""

    group: dist.ProcessGroup
    ranks: Sequence[int]

    def __call__(self, outbox: Tensor, sent: Sizes, inbox: Tensor, arriving: Sizes) -> Callable[[], object]:
        if inbox.is_cuda and "cuda:gloo" in dist.get_backend_config(self.group):  # it sends only from the host
            wait_on_host = self(outbox.cpu(), sent, on_host := torch.empty_like(inbox, device="cpu"), arriving)
            return lambda: (wait_on_host(), inbox.copy_(on_host))
        messages = [
            dist.P2POp(op, box[stop - size : stop], self.ranks[rank], self.group)  # type: ignore[arg-type]
            for op, box, sizes in ((dist.irecv, inbox, arriving), (dist.isend, outbox, sent))
            for (rank, size), stop in zip(sizes.items(), accumulate(sizes.values()))
            if size
        ]
        works = dist.batch_isend_irecv(messages) if messages else []
        return lambda: [work.wait() for work in works]


class Exchange:
    """Starts when it is made. `sends` and `shapes` are keyed by rank; `like` gives dtype and device."""

    def __init__(
        self,
        post: Post,
        sends: Mapping[int, Sequence[Tensor]],
        shapes: Mapping[int, Sequence[Shape]],
        like: Tensor,
        as_fp8: bool = False,
    ) -> None:
        self._shapes, self._dtype, self._as_fp8 = shapes, like.dtype, as_fp8
        sent_shapes = {rank: [x.shape for x in tensors] for rank, tensors in sends.items()}
        sent, arriving = (
            {rank: sum(map(self._bytes, by_rank[rank])) for rank in sorted(by_rank)}
            for by_rank in (sent_shapes, shapes)
        )
        outbox = like.new_empty(sum(sent.values()), dtype=torch.uint8)
        self._pack(sends, self._slots(outbox, sent_shapes))
        self._inbox = like.new_empty(sum(arriving.values()), dtype=torch.uint8)
        self._finish: Callable[[], object] | None = post(outbox, sent, self._inbox, arriving)
        self._outbox: Tensor | None = outbox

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

    def _pack(self, sends: Mapping[int, Sequence[Tensor]], slots: Iterator[tuple[int, int, Tensor]]) -> None:
        for rank, index, slot in slots:
            x = sends[rank][index].detach()
            if not self._as_fp8:
                slot.view(self._dtype).view(x.shape).copy_(x)
            elif x.numel():
                fp8.encode(x, slot)

    def _arrived(self) -> Iterator[tuple[int, int, Tensor]]:
        if self._finish is not None:
            self._finish()
            self._finish = self._outbox = None
        return self._slots(self._inbox, self._shapes)

    def _bytes(self, shape: Shape) -> int:
        return fp8.encoded_bytes(shape) if self._as_fp8 else math.prod(shape) * self._dtype.itemsize

    def _slots(self, message: Tensor, shapes: Mapping[int, Sequence[Shape]]) -> Iterator[tuple[int, int, Tensor]]:
        start = 0
        for rank in sorted(shapes):
            for index, size in enumerate(map(self._bytes, shapes[rank])):
                yield rank, index, message[start : start + size]
                start += size
