"""Activation checkpointing for each block, with the saved inputs optionally in host memory."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lit_cp.context.attention import keep_attention
from lit_cp.transforms.options import Keep

_LARGEST_AHEAD = 2**32  # bytes; a larger input is not fetched early, since the room is then worth more than the wait


class Recomputation:
    """`recomputation(keep, forward, ...)` is `forward(...)`, holding only what `keep` says until backward."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._offload = device, Offload(device)

    def __call__(self, keep: Keep, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if keep is Keep.ALL or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        policy: dict[str, Any] = {}
        if keep in (Keep.ATTENTION, Keep.ATTENTION_AND_ON_HOST):
            policy["context_fn"] = keep_attention
        offloads = keep in (Keep.ON_HOST, Keep.ATTENTION_AND_ON_HOST)
        with saved_tensors_hooks(self._offload.pack, self._offload.unpack) if offloads else nullcontext():
            # checkpoint replays the random stream of only those devices that a positional tensor is on.
            marker = torch.empty(0, device=self._device)
            return checkpoint(lambda _, *args: forward(*args, **kwargs), marker, *args, use_reentrant=False, **policy)


def to_host(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, device="cpu", pin_memory=x.is_cuda).copy_(x, non_blocking=True)


class _Stored:
    """A tensor in host memory, linked to the one stored before it, which backward will want next."""

    def __init__(self, host: Tensor, device: torch.device, earlier: "ref[_Stored] | None") -> None:
        self.host, self.device, self.earlier = host, device, earlier
        self.fetched: Tensor | None = None


class Offload:
    """Saved-tensor hooks that copy on a side stream: out while the block computes, and back one block ahead.

    torch's `save_on_cpu` copies on the compute stream, which then waits. On the CPU the streams do nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._api = torch.get_device_module(device.type)
        self._side = self._api.Stream()
        self._latest: ref[_Stored] | None = None
        self._leaving: Tensor | None = None  # held until its copy is known to be over, so that its memory is not reused

    def pack(self, x: Tensor) -> Tensor | _Stored:
        if x.numel() == 0 or not x.is_floating_point():
            return x.detach()
        self._api.current_stream().wait_stream(self._side)
        self._side.wait_stream(self._api.current_stream())
        with self._api.stream(self._side):
            stored = _Stored(to_host(x.detach()), x.device, self._latest)
        self._latest, self._leaving = ref(stored), x.detach()
        return stored

    def unpack(self, stored: Tensor | _Stored) -> Tensor:
        if isinstance(stored, Tensor):
            return stored
        self._fetch(stored)
        self._api.current_stream().wait_stream(self._side)
        x, stored.fetched, self._leaving = stored.fetched, None, None
        earlier = None if stored.earlier is None else stored.earlier()
        if earlier is not None and earlier.host.nbytes <= _LARGEST_AHEAD:
            self._fetch(earlier)
        assert x is not None
        return x

    def _fetch(self, stored: _Stored) -> None:
        if stored.fetched is None:
            stored.fetched = stored.host.new_empty(stored.host.shape, device=stored.device)  # from the compute stream
            self._side.wait_stream(self._api.current_stream())
            with self._api.stream(self._side):
                stored.fetched.copy_(stored.host, non_blocking=True)
            if stored.fetched.is_cuda:
                stored.fetched.record_stream(self._side)  # in case it is freed without ever being asked for
