"""What `torch.compile` does in place of Inductor, whose kernels no simulated card can run."""

from collections.abc import Callable, Sequence

import torch


def install(compile_kernels: bool) -> None:
    """Dynamo and AOTAutograd trace as they would for Inductor. The graphs then run one operator at a time."""

    def compile_graph(wrapper: object, graph: torch.fx.GraphModule, inputs: Sequence[object], **_: object) -> Callable:
        if compile_kernels:
            from simulator import triton_build

            return triton_build.backend(graph, inputs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph
