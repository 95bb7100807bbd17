"""What `torch.compile` does in place of Inductor, whose kernels no simulated card can run."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule


def install(compile_kernels: bool) -> None:
    """Dynamo and AOTAutograd trace as they would for Inductor. The graphs then run one operator at a time."""
    backend = _trace_only
    if compile_kernels:
        from simulator import triton_build  # it takes seconds to import

        triton_build.install()
        backend = triton_build.backend
    torch._TorchCompileInductorWrapper.__call__ = lambda wrapper, graph, inputs, **_: backend(graph, inputs)


def _trace_only(graph: GraphModule, inputs: Sequence[object]) -> Callable:
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
