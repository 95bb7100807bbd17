"""Run a block outside training, so that it leaves nothing behind and its results can be compared.

Tracing and verifying call the user's own block several times before its first real call. Training must then go on as if
they had not, also when the block raised.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lit_cp.compat import torch_compat
from lit_cp.kernels.precision import full_precision
from lit_cp.models.plain.snapshot import Snapshot, TensorSnapshot
from lit_cp.parallel.dry_run import Call, dry_run

_INTEGER_DRAWS = ("randint", "randint_like", "randperm", "multinomial", "random_")
_CONSTANT_DRAW = 0.96875  # exact in bf16, and above any usual rate of dropping


@contextmanager
def block_dry_run(call: Call) -> Iterator[None]:
    """Extend `dry_run` for code that lit_cp does not know: also restore its parameters and its Python state.

    Inside, nothing is compiled, fp32 matrices are multiplied in fp32, and gradients are on wherever they can be.
    """
    with (
        dry_run(call.module, call.hidden.device),
        full_precision(),
        torch.compiler.set_stance("force_eager"),
        torch_compat.outside_autograd_functions(),  # the call may come from a reentrant checkpoint's forward
        torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
    ):
        objects = Snapshot(call)
        tensors = TensorSnapshot(call.module)
        try:
            yield
        finally:
            objects.restore()
            tensors.restore()


class ConstantRandomness(torch_compat.TorchDispatchMode):
    """Makes every random number the same, and dropout keep all, so that runs on different tokens can be compared.

    Integers, and draws from a generator that is passed in, stay as they are.

    Args:
        on_dispatch: is called with each aten operation and its arguments, before it runs.
    """

    def __init__(self, on_dispatch: Callable[[Any, Any], None] = lambda func, args: None) -> None:
        super().__init__()
        self._on_dispatch = on_dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._on_dispatch(func, args)
        out = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if not is_random(func) or name in _INTEGER_DRAWS or kwargs.get("generator") is not None:
            return out
        if name == "native_dropout":
            x, p, is_training = args[:3]
            dropped, mask = out
            return x / (1 - p) if is_training and p < 1 else dropped, mask.fill_(True)
        if isinstance(out, Tensor):
            return out.fill_(1 if "bernoulli" in name else _CONSTANT_DRAW)
        return out


def is_random(func: Any) -> bool:
    """Whether an aten operation draws random numbers.

    Fused attention is tagged so even without dropout. It is left out, since dry runs with dropout do not use it.
    """
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.overloadpacket.__name__
