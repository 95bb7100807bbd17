"""Put a module's buffers back after a run that training must not notice.

A forward pass may write to a buffer (running statistics), bind its name to another tensor, or register a new one (a
rotary cache that grows). Such a buffer usually has plain attributes that describe it, such as the length that is
cached. If only one of the two were put back, the next pass would trust a cache that is not there. So both are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.compat.torch_compat import buffer_tables

_LARGE_BUFFER = 2**20  # entries; the copy of a larger one, such as a mask for the longest sequence, waits on the host
# Parameters, children and hooks are among these. They are left alone: FSDP swaps parameters, and tracks which are in.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))

_Container = dict[Any, Any] | list[Any] | set[Any]


@contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[None]:
    """On exit, also after an error, the module has the buffers that it had on entry, with the same values.

    If it has any buffer, before or after, the attributes of all its parts are put back too, and so are the entries of
    those that are lists, dicts or sets.
    """
    had_buffers = next(module.buffers(), None) is not None
    values = [_SavedValue(buffer) for buffer in module.buffers() if not buffer.is_meta]
    containers = [(container, container.copy()) for part in module.modules() for container in _containers(part)]
    try:
        yield
    finally:
        if had_buffers or next(module.buffers(), None) is not None:
            for container, before in containers:
                _put_back(container, before)
            for value in values:
                value.restore()


class _SavedValue:
    """A buffer and a copy of its values."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._memory = buffer.data  # keeps the old shape if the buffer is resized, or its `.data` is assigned
        stored = _unexpanded(self._memory)
        self._copy = stored.to("cpu" if stored.numel() > _LARGE_BUFFER else stored.device, copy=True)

    def restore(self) -> None:
        if self._copy.dtype != self._buffer.dtype or _stored_shapes(self._buffer) != _stored_shapes(self._memory):
            self._buffer.data = self._memory
        # Through `.data`, which leaves the version alone: an earlier graph may have saved this buffer for backward.
        _unexpanded(self._buffer.data).copy_(self._copy)


def _unexpanded(x: Tensor) -> Tensor:
    """The view of `x` that undoes `expand`, since an expanded tensor cannot be written to."""
    if x.layout == torch.strided:
        for dim, (size, stride) in enumerate(zip(x.shape, x.stride())):
            if size > 1 and stride == 0:
                x = x.narrow(dim, 0, 1)
    return x


def _stored_shapes(x: Tensor) -> tuple[torch.Size, torch.Size]:
    return x.shape, _unexpanded(x).shape


def _containers(part: nn.Module) -> list[_Container]:
    """Where one module keeps its buffers and its own attributes."""
    attributes = vars(part)
    own = [x for name, x in attributes.items() if name not in _TORCH_ATTRIBUTES and type(x) in (dict, list, set)]
    return [attributes, *buffer_tables(part), *own]


def _put_back(container: Any, before: _Container) -> None:
    """Give `container` the entries of `before`. It stays the same object, and is not written to if it has them."""
    if _identities(container) == _identities(before):
        return
    container.clear()
    if isinstance(container, list):
        container.extend(before)
    else:
        container.update(before)


def _identities(container: _Container) -> list[int]:
    entries = [*container, *container.values()] if isinstance(container, dict) else container
    return [id(entry) for entry in entries]
