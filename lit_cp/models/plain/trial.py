"""Run a block apart from training: with no trace left, no chance involved, and no message sent by its own code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lit_cp.compat import torch_compat
from lit_cp.kernels.precision import full_precision
from lit_cp.models.plain.snapshot import Snapshot, TensorSnapshot
from lit_cp.parallel.dry_run import Call, dry_run

_COUNTING = ("randint", "randint_like", "randperm", "multinomial", "random_")


@contextmanager
def trying(call: Call) -> Iterator[None]:
    """Gradients are on inside, wherever they can be."""
    with (
        dry_run(call.module, call.hidden.device),
        full_precision(),
        torch.compiler.set_stance("force_eager"),
        torch_compat.outside_autograd_functions(),
        torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
    ):
        snapshot, tensors = Snapshot(call), TensorSnapshot(call.module)
        try:
            yield
        finally:
            snapshot.restore()
            tensors.restore()


class WithoutChance(torch_compat.TorchDispatchMode):
    """Every random number is the same, and dropout keeps all, so that runs on different tokens can be compared."""

    def __init__(self, watch: Callable[[Any, Any], None] = lambda func, args: None) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watch(func, args)
        out, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not is_random(func) or name in _COUNTING or (kwargs or {}).get("generator") is not None:
            return out
        if name == "native_dropout":
            return args[0] / (1 - args[1]) if args[2] and args[1] < 1 else out[0], out[1].fill_(True)
        return out.fill_(1 if "bernoulli" in name else 0.96875) if isinstance(out, Tensor) else out


def is_random(func: Any) -> bool:
    """Fused attention is tagged so even without dropout, and trials with dropout do not use it."""
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.overloadpacket.__name__
