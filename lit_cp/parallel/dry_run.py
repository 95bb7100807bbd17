"""Dry runs: run a layer once more than training needs, to measure it or to compare a fast path with the plain code.

Training must give the same result with and without them. So a dry run draws from a copy of the random stream, calls
none of the user's hooks, puts buffers back, and adds nothing to any `.grad`. The layer's own collectives do run, so the
ranks that take part in them must make the same dry runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lit_cp.compat.torch_compat import tree_leaves, tree_map_only
from lit_cp.context.kept import Kept
from lit_cp.context.layout import Layout
from lit_cp.kernels.precision import full_precision
from lit_cp.parallel import rng
from lit_cp.parallel.buffers import restoring_buffers
from lit_cp.parallel.fsdp import local_part
from lit_cp.parallel.modules import without_foreign_hooks
from lit_cp.parallel.tiling import current_autocast, forgetting

T = TypeVar("T")
Together = Callable[[Any], list[Any]]  # gives the value of each rank that holds this batch; all must call it

_SAMPLE = 2**16  # values that are compared of each tensor


@dataclass(frozen=True)
class Call:
    """A module, and the arguments of one call of it."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor among the arguments, however deeply nested."""
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    @property
    def hidden(self) -> Tensor:
        """The first tensor of floats, `[..., width]`."""
        return next((x for x in self.tensors if x.is_floating_point() and x.ndim), torch.empty(0, 1))

    @property
    def tokens(self) -> int:
        """How many tokens `hidden` holds, over all its rows."""
        return self.hidden.shape[:-1].numel()

    @property
    def ulysses_size(self) -> int:
        """The Ulysses size of the layout among the arguments, or 0. What attention saves depends on it."""
        layouts = (getattr(x, "layout", x) for x in tree_leaves((self.args, self.kwargs)) if not isinstance(x, Tensor))
        return next((layout.ulysses_size for layout in layouts if isinstance(layout, Layout)), 0)

    def to(self, fn: Callable[..., T]) -> T:
        """Call `fn` with these arguments."""
        return fn(*self.args, **self.kwargs)

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """The same call with `change(x)` in place of each tensor."""
        return Call(self.module, *tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def copy(self) -> "Call":
        """The same call on new tensors, which may be changed in place."""
        return self.changed(lambda x: _leaf(x).clone())


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


@contextmanager
def dry_run(module: nn.Module, device: torch.device, saved: Callable[[Tensor], None] | None = None) -> Iterator[Kept]:
    """What runs inside leaves the random stream and the module's buffers as they were, and calls no user's hook.

    Nothing is kept for backward, but `saved` is shown what would be. Yields what attention returned.
    """
    kept = Kept()
    with (
        restoring_buffers(module),
        without_foreign_hooks(module),
        rng.replaying(rng.get_state(device), device),
        current_autocast(device.type)(),
        forgetting(saved),
        kept.recording(),
    ):
        yield kept


@full_precision()
def difference(
    plain: Callable[..., Any], fast: Callable[..., Any], call: Call, *, mean: Callable[[Tensor], Tensor] | None = None
) -> str | None:
    """How the outputs or gradients of `fast` differ from `plain`'s by more than rounding explains, if they do.

    What rounding explains is measured, by running `plain` again on inputs that are off by a rounding error. No fixed
    limit would do: in bf16, sharp attention magnifies such an error many times.

    If `fast` is shared by several ranks, `mean` averages its results over them.
    """
    device = call.hidden.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else call.hidden.dtype
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)  # fp64 models compute their norms in fp32

    def rounded(x: Tensor) -> Tensor:
        return (x.detach() * (1 + eps * _noise(x))).requires_grad_(x.requires_grad) if x.is_floating_point() else x

    expected, found = _results(plain, call), _results(fast, call)
    if mean is not None:
        found = {name: mean(found.get(name, torch.zeros_like(value))) for name, value in expected.items()}
    jittered = _results(plain, call.changed(rounded))
    for name, value in expected.items():
        if not value.isfinite().all():
            continue  # a fault of the batch, which the optimizer step will name
        error = (found.get(name, 0) - value).norm()
        from_rounding = (jittered.get(name, 0) - value).norm()
        allowed = 4 * from_rounding + max(1e-4, 2 * eps) * value.norm()
        if not error <= allowed:  # so that NaN fails
            return f"{name} is off by {error / value.norm():.1e}"
    return None


def _results(fn: Callable[..., Any], call: Call) -> dict[str, Tensor]:
    """Run `fn` forward and backward. Returns a sample of each output and gradient, under a name for messages."""
    device = call.hidden.device
    call = call.changed(_leaf)
    leaves = {f"input {index}": x for index, x in enumerate(call.tensors)} | dict(call.module.named_parameters())
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    # These hooks override the dry run's, which keep nothing for backward.
    with rng.replaying(rng.get_state(device), device), saved_tensors_hooks(Tensor.detach, lambda x: x):
        outputs = [x for x in tree_leaves(call.changed(Tensor.clone).to(fn)) if isinstance(x, Tensor)]
    results = {f"output {index}": _sample(x) for index, x in enumerate(outputs)}
    live = [x for x in outputs if x.requires_grad]
    if leaves and live:
        with torch.autocast(device.type, enabled=False):
            gradients = torch.autograd.grad(live, [*leaves.values()], [*map(_noise, live)], allow_unused=True)
        results |= {f"the gradient of {name}": _sample(x) for name, x in zip(leaves, gradients) if x is not None}
    return results


def _noise(like: Tensor) -> Tensor:
    """Normal noise that is the same on every rank, as tensor parallelism needs."""
    generator = torch.Generator(like.device).manual_seed(0)
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


def _sample(x: Tensor) -> Tensor:
    """About `_SAMPLE` evenly spaced values of this rank's part of `x`, or all of a small one, in fp32."""
    flat = local_part(x).flatten()
    step = len(flat) // _SAMPLE | 1  # odd, so that it does not meet the same few columns of every row
    return flat[::step].to(torch.float32, copy=True)
