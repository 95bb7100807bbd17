"""How much of a device's memory is left for activations."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from lit_cp.parallel.fsdp import local_part
from lit_cp.parallel.host_memory import host_memory
from lit_cp.parallel.model_spec import Block, ModelSpec
from lit_cp.parallel.options import Options

USABLE = 0.9  # of a device's memory; the rest is left for the CUDA context, NCCL and fragmentation


def gathered_bytes(
    model: nn.Module, blocks: Sequence[Block], gathered: int, stored: int, expert_size: int = 1
) -> tuple[int, int]:
    """What FSDP holds whole, at so many bytes a parameter: the root's parameters, and its buffers for the layers.

    Those are the layer in use, the next one, and the last one's gradients.
    """
    sizes = [_numel(block.module) for block in blocks]
    held = (size - sum(map(_numel, b.routed)) * (expert_size - 1) // expert_size for size, b in zip(sizes, blocks))
    return gathered * (_numel(model) - sum(sizes)), (3 * gathered + stored) * max(held, default=0)


def head_bytes(spec: ModelSpec, tile: int | None) -> int:
    """The head's gradient in fp32, and what a tile of logits takes on its way to the loss."""
    if spec.head is None:
        return 0
    vocabulary = spec.head.vocabulary
    is_trained = any(parameter.requires_grad for parameter in spec.head.module.parameters())
    return 4 * spec.head.parameters * is_trained + (6 if spec.head.projection else 14) * vocabulary * (tile or 0)


def free_bytes(device: torch.device, ranks_per_node: int) -> float:
    if device.type != "cuda":
        return USABLE * host_memory().available / ranks_per_node
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - used
    return min(USABLE * total - used, 0.95 * (free + cached))  # the second, where another process shares the card


class FreeMemory:
    """Called at the start of a forward pass, it gives the bytes that the layers' activations may take."""

    def __init__(self, options: Options, device: torch.device, ranks_per_node: int, updates: Callable[[], int]) -> None:
        self._options, self._device, self._ranks_per_node, self._updates = options, device, ranks_per_node, updates
        self._shards: list[nn.Parameter] = []
        self._reserved = 0

    def attach(self, module: nn.Module, specs: Sequence[ModelSpec]) -> None:
        """Once the module is sharded."""
        self._shards = [p for p in module.parameters() if p.device.type == self._device.type]
        stored = max((p.element_size() for p in module.parameters()), default=0)
        blocks = [block for spec in specs for block in spec.blocks]
        gathered = 2 if self._options.gather_bf16 else stored
        _, buffers = gathered_bytes(module, blocks, gathered, stored, self._options.expert_parallel_size)
        tile = self._options.loss_tile(self._device.type)
        self._reserved = buffers + sum(head_bytes(spec, tile) for spec in specs)

    def __call__(self) -> float:
        if self._options.activation_memory is not None:
            return self._options.activation_memory * 1e9
        moments = 0 if self._updates() else 2  # AdamW makes them in its first step
        coming = sum(local_part(p).nbytes * (moments + (p.grad is None)) for p in self._shards if p.requires_grad)
        return free_bytes(self._device, self._ranks_per_node) - coming - self._reserved


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
