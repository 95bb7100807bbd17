"""Launch a newly compiled graph once, forward and backward, without talking to any other rank.

Some of a compiler's work waits for the first launch: Triton builds and tunes its kernels then, and a backward graph may
be compiled only when it is needed. An error from that would come in the middle of a layer, when some collectives have
been sent and other ranks are waiting for the rest, and nothing could be done about it. Here it concerns one rank alone,
which can still run the plain code instead. The kernels are also tuned on the sizes of the real batch.

No attention is computed, and no more memory is held than when the graph trains.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from lit_cp.compat.torch_compat import TorchDispatchMode, has_no_storage, tree_leaves, tree_map_only

_LOCAL_NAMESPACES = ("aten", "prim", "prims", "inductor", "profiler")  # any other operator may communicate


def warm_up(graph: Callable[..., Any], inputs: Sequence[Any], written: Sequence[bool]) -> None:
    """Run `graph(*inputs)` and its backward, and discard the results. `written` marks the inputs that it changes."""
    detached = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
    leaves = [x for x in detached if isinstance(x, Tensor) and x.requires_grad]
    with _WithoutMessages(), saved_tensors_hooks(Tensor.detach, lambda x: x):
        outputs = graph(*(x.clone() if is_written else x for x, is_written in zip(detached, written, strict=True)))
        outputs = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad]
        if not (outputs and leaves):
            return
        edges = [get_gradient_edge(x) for x in outputs]
        device = outputs[0].device
        gradients = [x.new_zeros(()).expand_as(x) for x in outputs]
        del outputs  # training has freed them by the time of their backward
        with torch.autocast(device.type, enabled=False):
            torch.autograd.grad(edges, leaves, gradients, allow_unused=True)


class _WithoutMessages(TorchDispatchMode):
    """Collectives, sharded attention and other custom operators do nothing, and return zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor goes first, and its collectives then come back through here
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func.namespace in _LOCAL_NAMESPACES or not tensors or has_no_storage(tensors[0]):
            return func(*args, **(kwargs or {}))
        if func.name() == "_c10d_functional::wait_tensor":
            return args[0]
        # Whatever has been compiled can tell the shapes of its results from those of its arguments.
        shapes = {x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors}
        originals = {shape: x for x, shape in shapes.items()}

        def result(shape: Tensor) -> Tensor:
            if shape in originals:  # of an operator that works in place
                return originals[shape]
            return torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype, device=tensors[0].device).zero_()

        args, kwargs = tree_map_only(Tensor, shapes.__getitem__, (args, kwargs or {}))
        return tree_map_only(Tensor, result, func(*args, **kwargs))
