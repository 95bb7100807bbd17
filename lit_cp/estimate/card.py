"""The attention kernels of a default install on an H100, for tensors without storage.

The kernels' own classes divide, pad and copy each call as they do on the card. Only the operators under them are
replaced, by functions that allocate what the real ones do: their results, and their workspace while they run. The sizes
follow torch's `flash_api.cpp` and the SDPA node of cuDNN's front end; they have not been measured on a GPU.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from lit_cp.context import operator
from lit_cp.estimate.stand_ins import AllocatingKernel
from lit_cp.kernels import flex, occupancy, rows
from lit_cp.kernels.base import Kernel, Kind
from lit_cp.kernels.choose import Ranking
from lit_cp.kernels.cudnn import CudnnKernel
from lit_cp.kernels.torch_flash import TorchFlashKernel
from lit_cp.plan.schedule import Call

MULTIPROCESSORS = 132
_CAPABILITY = (9, 0)
_FLASH_BLOCK = 128  # rows by which the flash kernel pads each sequence in its fp32 buffers


@contextmanager
def kernels(multiprocessors: int) -> Iterator[None]:
    """Inside, attention launches what it would on a card with so many SMs. A dispatch mode must answer `OPERATORS`."""
    # New objects, since the executor remembers how each kernel divided a plan, and that depends on the card.
    installed = (CudnnKernel(), TorchFlashKernel(), flex.FlexKernel(), AllocatingKernel())
    with ExitStack() as stack:
        for owner, name, stand_in in [
            (operator, "kernels_for", lambda group, kind: _ranking(installed, kind)),
            (occupancy, "wave_rows", lambda device: multiprocessors * occupancy.BLOCK_ROWS),
            (rows, "merge", lambda *args: None),  # Triton's works in place
            (flex, "blocks_of", lambda call, device: (None, None)),
            (flex, "_compiled", lambda fn, backend: _flex),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


class _DistinctLaunches(Ranking):
    """Leaves out work that cannot raise the peak. Millions of tokens make thousands of launches that are alike.

    Two of each shape are kept, since the first may run before the totals exist, or before a ring sends.
    """

    @cached_property
    def _calls(self) -> Counter[object]:
        return Counter()

    def launches(self, call: Call, q: Tensor) -> Iterator[tuple[Kernel, Call]]:
        self._calls[q.shape, _shape(call)] += 1
        if self._calls[q.shape, _shape(call)] > 2:
            return
        pieces: Counter[object] = Counter()
        for kernel, piece in super().launches(call, q):
            pieces[kernel, _shape(piece)] += 1
            if pieces[kernel, _shape(piece)] <= 2:
                yield kernel, piece


def _shape(call: Call) -> tuple[object, ...]:
    """The same for calls that differ only in their place, or by a few rows. Rows that do not adjoin are copied."""
    return call.window, *((len(side) // _FLASH_BLOCK, side.as_slice is None) for side in (call.q, call.k))


def _ranking(installed: Sequence[Kernel], kind: Kind) -> Ranking:
    on_card = kind._replace(device=torch.device("cuda", 0))
    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: _CAPABILITY),
        mock.patch.object(rows, "has_triton", lambda: True),
    ):
        able = [kernel for kernel in installed if kernel.supports(on_card)]
    return _DistinctLaunches(able, able)


def _flash_forward(q: Tensor, *others: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """`[tokens, heads, head_dim]`."""
    return torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32), None, None, None


def _flash_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> tuple[Tensor, ...]:
    sequences, head_dim = len(others[2]) - 1, q.shape[2]
    multiple = 32 if head_dim <= 128 else 64
    padded = (len(q) + _FLASH_BLOCK * sequences, q.shape[1], -(-head_dim // multiple) * multiple)
    return _gradients(q, k, v, padded, grouping=q.shape[1] // k.shape[1])


def _cudnn_forward(q: Tensor, *others: Any, **options: Any) -> tuple[Any, ...]:
    """`[1, heads, tokens, head_dim]`."""
    return torch.empty_like(q), q.new_empty(*q.shape[:3], 1, dtype=torch.float32), None, None, 0, 0, None, None, None


def _cudnn_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> tuple[Tensor, ...]:
    return _gradients(q, k, v, q.shape, grouping=q.shape[1] // k.shape[1])


def _gradients(q: Tensor, k: Tensor, v: Tensor, dq_shape: tuple[int, ...], grouping: int) -> tuple[Tensor, ...]:
    """Both kernels sum dQ in fp32, beside one value a row. Under GQA they make dK and dV for each query head first."""
    workspace = [q.new_empty(*dq_shape[:-1], dq_shape[-1] + 1, dtype=torch.float32)]
    if grouping > 1:
        workspace += [x.new_empty(grouping, *x.shape) for x in (k, v)]
    return tuple(torch.empty_like(x) for x in (q, k, v))


def _flex(tensors: list[Tensor], *mask_and_softmax: Any) -> tuple[Tensor, ...]:
    """FlexAttention's two passes need no workspace that grows with the head size."""
    q, k, v, *for_backward = tensors
    if for_backward:
        return tuple(torch.empty_like(x) for x in (q, k, v))
    return torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::_flash_attention_forward": _flash_forward,
    "aten::_flash_attention_backward": _flash_backward,
    "aten::_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "aten::_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}
