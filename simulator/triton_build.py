"""The compiler of `--compile-kernels`: Inductor lowers each graph for CUDA, and Triton builds its kernels for sm_90.

Neither needs a card, so this shows whether a graph would compile on one. The kernels cannot run, so the graph then runs
one operator at a time.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
import triton
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes import fuse_attention
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx import GraphModule
from triton.backends.compiler import GPUTarget


def backend(graph: GraphModule, inputs: Sequence[object]) -> Callable:
    return compile_fx.compile_fx(graph, inputs, inner_compile=_compile_and_run_plain)


def _compile_and_run_plain(graph: GraphModule, inputs: Sequence[object], **settings: object) -> Callable:
    plain = GraphModule(graph, copy.deepcopy(graph.graph))  # Inductor rewrites the graph that it is given
    compiled = compile_fx.compile_fx_inner(graph, inputs, **settings)
    compiled.current_callable = lambda arguments: plain(*arguments)
    return compiled


def _build_without_loading(kernel: CachingAutotuner, *args: object, **kwargs: object) -> None:
    """Build the first of the configurations that Inductor would try on the card."""
    binary = kernel._precompile_config(kernel.configs[0]).kernel
    name, size = kernel.inductor_meta["kernel_name"], len(binary.asm["cubin"])
    sys.stderr.write(f"simulate-gpu: built {name} for sm_90: {size:,} bytes\n")


def _driver() -> SimpleNamespace:
    """What Triton would ask of the CUDA driver."""
    card = torch.cuda.get_device_properties()
    properties = {
        "max_shared_mem": card.shared_memory_per_block_optin,
        "multiprocessor_count": card.multi_processor_count,
        "warpSize": card.warp_size,
        "max_num_regs": card.regs_per_multiprocessor,
    }
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size),
        get_current_device=torch.cuda.current_device,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cuda"),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def install() -> None:
    triton.runtime.driver.set_active(_driver())
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = _build_without_loading
    config.compile_threads = 1  # Inductor's worker processes would have no simulated card
    config.shape_padding = False  # it is decided by timing matrix products
    for launcher in ("use_static_cuda_launcher", "use_static_triton_launcher"):  # a CPU build has neither
        if hasattr(config, launcher):
            setattr(config, launcher, False)
    # A graph from either cache would skip the build, and then try to launch its kernels.
    config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    fuse_attention._sfdp_init = lambda *args: None  # patterns for written-out attention, which are slow to set up
