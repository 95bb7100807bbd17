"""FSDP2 over data × context, on every parameter of a module whose own `forward` may never be called."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from lit_cp.models.mesh import Mesh
from lit_cp.models.modules import blocks, outermost, parameter_uses, wrap_forward
from lit_cp.models.options import Options
from lit_cp.models.outputs import ShardedOutput

T = TypeVar("T")


class Gate:
    """Runs code with the root's parameters, those outside any block, gathered.

    FSDP does that around the root's `forward`. A LightningModule's steps, a call to one of its children and a late
    read of `.logits` all bypass `forward`, so they come through here.
    """

    def __init__(self) -> None:
        self.root: Any = None  # until the module is sharded, code simply runs
        self.updates = 0  # optimizer steps so far
        self._open = self._holding = False

    def __call__(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if self.root is None or torch.compiler.is_compiling():
            return fn(*args, **kwargs)
        if self._open:
            self.root.unshard()  # under manual optimisation, a backward inside the step has resharded it
            return fn(*args, **kwargs)

        def run() -> tuple[T, Any]:
            result = fn(*args, **kwargs)
            return result, result.eager if isinstance(result, ShardedOutput) else None  # for FSDP to hook

        self._open = True
        try:
            return self.root.lit_cp_run(run)[0]
        finally:
            self._open = False
            if not torch.is_grad_enabled():  # no backward will come to reshard it
                self.reshard()

    def before_backward(self, loss: Tensor) -> None:
        """Have this backward reduce the root's gradients, even if it starts inside a step."""
        if self._open:
            self.root.lit_cp_run(lambda: loss)

    def after_update(self) -> None:
        self.updates += 1
        self.reshard()

    def reshard(self) -> None:
        """Gathered copies go stale at the next update, and an optimizer built on them would train nothing."""
        if self.root is not None and not self._holding:
            self.root.reshard()

    @contextmanager
    def holding_everything(self) -> Iterator[None]:
        """Keep every parameter gathered, so that data ranks can run different numbers of forward passes."""
        units = [module for module in self.root.modules() if isinstance(module, FSDPModule)]
        self._holding = True
        self(lambda: None)
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            self._holding = False
            for unit in units:
                unit.set_reshard_after_forward(unit is not self.root, recurse=False)
                unit.reshard()


def shard_parameters(module: Any, mesh: Mesh, options: Options, gate: Gate) -> None:
    """Units that the user's `configure_model` has sharded stay as they are."""
    theirs = {p for _, unit in outermost(module, lambda m: isinstance(m, FSDPModule)) for p in unit.parameters()}
    _require_all_replicas(theirs, mesh)
    pin = mesh.device.type == "cuda"
    gathered_as = torch.bfloat16 if options.gather_bf16 else None
    shard = partial(
        fully_shard,
        mesh=mesh.fsdp,
        offload_policy=CPUOffloadPolicy(pin_memory=pin) if options.cpu_offload else OffloadPolicy(),
        mp_policy=MixedPrecisionPolicy(gathered_as, gathered_as and torch.float32, cast_forward_inputs=False),
        ignored_params=_replicate_misfits([p for p in module.parameters() if p not in theirs], mesh),
    )
    uses = parameter_uses(module)
    for block in blocks(module):
        own = parameter_uses(block)
        if own and all(uses[parameter] == count and parameter not in theirs for parameter, count in own.items()):
            unit = shard(block)
            if _has_separate_experts(block) and hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True)  # an expert may get tokens on some ranks only
    if not isinstance(module, FSDPModule):
        shard(module, reshard_after_forward=False)

    module.lit_cp_run = MethodType(lambda _, fn: fn(), module)
    register_fsdp_forward_method(module, "lit_cp_run")
    gate.root = module
    for user in dict.fromkeys(_users_of_the_root(module)):
        wrap_forward(user, gate)


def _users_of_the_root(module: nn.Module) -> list[nn.Module]:
    """`module` and those of its parts that hold a parameter outside every other unit."""
    below = [user for child in module.children() if not isinstance(child, FSDPModule) for user in _users_of_the_root(child)]
    holds_any = below or any(True for _ in module.parameters(recurse=False)) or isinstance(module, FSDPModule)
    return [module, *below] if holds_any else []


def _has_separate_experts(block: nn.Module) -> bool:
    return any("expert" in name and isinstance(part, nn.ModuleList | nn.ModuleDict) for name, part in block.named_modules())


def _replicate_misfits(parameters: list[nn.Parameter], mesh: Mesh) -> set[nn.Parameter]:
    """FSDP takes no scalar, and trains one dtype. Other parameters stay whole, and a hook averages their gradients."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    main_dtype = max(sizes, key=sizes.__getitem__, default=None)
    misfits = {p for p in parameters if p.ndim == 0 or (p.requires_grad and p.dtype != main_dtype)}

    def average(grad: Tensor) -> Tensor:
        grad = grad / mesh.replicas.size()
        dist.all_reduce(local_part(grad), group=mesh.replicas)
        return grad

    for parameter in misfits:
        if parameter.is_meta:
            raise ValueError("A scalar parameter, or one of a second dtype, cannot be built on the meta device.")
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(mesh.device)
        if parameter.is_floating_point():
            trained = parameter.requires_grad  # a frozen one may be thawed later
            parameter.requires_grad_().register_hook(average)
            parameter.requires_grad_(trained)
    return misfits


def local_part(x: Tensor) -> Tensor:
    """This rank's shard, sharing memory with `x`."""
    return x.detach().to_local() if isinstance(x, DTensor) else x.detach()


def _require_all_replicas(parameters: set[nn.Parameter], mesh: Mesh) -> None:
    replicas = set(dist.get_process_group_ranks(mesh.replicas))
    for used in {p.device_mesh for p in parameters if isinstance(p, DTensor)}:
        if not replicas <= set(used.mesh.flatten().tolist()):
            raise ValueError(
                "configure_model called fully_shard on a mesh that leaves out some data or context ranks, so their "
                "gradients would be lost. Use self.device_mesh['data_parallel'], or leave sharding to the strategy."
            )
