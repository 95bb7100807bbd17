"""The strategy for Lightning Fabric.

The user writes the loop, so the rank syncs and the check of the gradients stand in the calls that such a loop makes:
`backward`, `optimizer.step`, clipping and saving. Pre-emption and resuming the data are left to that loop.
"""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from lightning.fabric.strategies import ModelParallelStrategy
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lit_cp.compat import lightning_compat
from lit_cp.distributed.warn_once import WarnOnce
from lit_cp.models.parallelize import parallelized
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.parameters.global_tensor import GlobalTensor, job_of
from lit_cp.strategy import gradients, loaders, logged_values, metrics, random_streams, scaler
from lit_cp.strategy.base import ContextParallelBase
from lit_cp.strategy.fabric_checkpoints import FabricCheckpoints
from lit_cp.strategy.optimizers import prepare, updating_shards
from lit_cp.strategy.peer_batches import BatchSource, refuse_repeats
from lit_cp.strategy.peer_losses import LocalLosses
from lit_cp.strategy.sync_points import SAME_STEPS

T = TypeVar("T")


class FabricContextParallelStrategy(ContextParallelBase, FabricCheckpoints, ModelParallelStrategy):  # type: ignore[misc]
    """Tensor and context parallelism for Fabric, with the arguments of `ContextParallelStrategy`.

    `parallelize_fn(module, device_mesh)` runs first, as a LightningModule's `configure_model` would.
    """

    def __init__(
        self, *args: Any, parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None, **kwargs: Any
    ) -> None:
        self._user_parallelize = parallelize_fn or (lambda module, mesh: module)
        # Weak, so that a module which the script drops is freed. Each rank's garbage collector takes its own time over
        # that, so no collective may depend on what is still here.
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._has_local_losses = LocalLosses()
        self._has_stepped = False
        self._warn_once = WarnOnce(rank_zero_warn)
        self._first_batch: bytes | None = None  # of the loader that was opened last
        super().__init__(*args, **kwargs)
        if self.weight_loss_by_tokens:
            raise ValueError("weight_loss_by_tokens is for Trainer. With Fabric, pass num_items_in_batch to the model.")

    def _parent_arguments(self) -> dict[str, Any]:
        return {"parallelize_fn": self._user_parallelize}

    def _configure_launcher(self) -> None:
        self._check_launch()
        super()._configure_launcher()

    def setup_environment(self) -> None:
        """Join the ranks and build the mesh."""
        with random_streams.without_reseeding():
            self._meet()
        metrics.sync_over_data_ranks(self.mesh)  # a Fabric script has no end at which to undo it
        lightning_compat.keep_fabrics_sampler(FabricContextParallelStrategy)
        lightning_compat.allow_chosen_gradients()
        logged_values.count_fabrics_batches_once(FabricContextParallelStrategy)
        self._scaler = scaler.install(self.precision, self.mesh)
        self.step = gradients.Step(self.mesh, self.rank_sync, is_scaled=self._scaler is not None)
        self.precision.convert_module = lambda module: module  # type: ignore[method-assign]  # parallelize casts it

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Shard a module in place, after the user's `parallelize_fn`."""
        if parallelized(module) is None:
            module = self._user_parallelize(module, self.device_mesh)
        self._parallelize(module, self.precision.precision)
        self._modules.add(module)
        _bind_replaced_methods(module)
        rank_zero_info(f"lit_cp {self.describe(self.precision.precision)}")
        return module

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        """Shard a module. Its parameters stay the same objects, so optimizers that were built on them go on working."""
        module = self.setup_module(module)
        return module, [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Prepare an optimizer for sharded parameters. One that holds any other parameter is refused."""
        current = set()
        for fsdp_root in self._fsdp_roots():
            fsdp_root.reshard()
            current |= set(fsdp_root.root.parameters())
        if any(parameter not in current for group in optimizer.param_groups for parameter in group["params"]):
            raise ValueError(
                "The optimizer has parameters that are not those of a sharded module, and would not be trained. Call "
                "fabric.setup(model, optimizer), or call fabric.setup_module(model) before fabric.setup_optimizers."
            )
        prepare(optimizer)
        return optimizer

    def process_dataloader(self, dataloader: DataLoader[object]) -> DataLoader[object]:
        """Wrap a loader so that peers get the same batches."""
        loaders.seed_workers_alike(dataloader, self.mesh)
        source = BatchSource(self.mesh, self._warn_once)
        source.add(dataloader, "loader")

        def note_first_batch(batch: object) -> None:
            self._first_batch = source.identify(batch)

        return cast(DataLoader[object], loaders.CheckedLoader(dataloader, self.mesh, source, note_first_batch))

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """All-reduce a tensor. A sum counts each sample once, not once for each peer."""
        return self._reduce(tensor, group, reduce_op)

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        """Run backward, once the ranks have checked that all of them are about to."""
        self.rank_sync.losses.add(tensor, self.precision.precision, any(map(self._has_local_losses, self._modules)))
        with self.rank_sync.around_backward():
            self.step.note_backward()
            super().backward(tensor, module, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """Take an optimizer step, or raise on every rank if a gradient is not finite."""
        self._unscale(optimizer)
        self.step.finish(optimizer, "A gradient", "the step was not taken", may_be_mended=True)
        with updating_shards(optimizer):
            result = super().optimizer_step(optimizer, **kwargs)
        self._after_update(optimizer)
        self.rank_sync.losses.make_due()
        facts = {"the operation": "the end of an optimizer step"}
        # Only an optimizer step shows that a loader is for training, and the run's first is the one to go by.
        mine = random_streams.state_checksum(self.mesh), None if self._has_stepped else self._first_batch
        self._has_stepped = True
        checksums, first_batches = zip(*self.rank_sync.among_all(facts, SAME_STEPS, mine, after_user_code=False))
        refuse_repeats(first_batches, self.mesh)
        random_streams.equalise(self.rank_sync.of_peers(list(checksums)), self.mesh)
        return result

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        """Clip by the norm of the whole gradients, and return that norm.

        `error_if_nonfinite` is not read: the optimizer's step refuses a norm that is not finite.
        """
        self._unscale(optimizer)
        return self.step.clip_by_norm(optimizer, max_norm, float(norm_type))

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        """Clamp each gradient to ±`clip_val`."""
        self._unscale(optimizer)
        self.step.clip_by_value(optimizer, clip_val)

    def _after_update(self, optimizer: Optimizer) -> None:
        """Tell each module of the step. Only those that it has changed may communicate, in the optimizer's order."""
        parameters = (p for group in optimizer.param_groups for p in group["params"] if type(p) is GlobalTensor)
        updated = dict.fromkeys(job_of(p).root for p in parameters)
        for fsdp_root in updated:
            fsdp_root.after_update()
        for fsdp_root in self._fsdp_roots():
            if fsdp_root not in updated:
                fsdp_root.after_update(is_updated=False)

    def _fsdp_roots(self) -> list[FsdpRoot]:
        return [sharded.fsdp_root for sharded in map(parallelized, self._modules) if sharded is not None]

    def _unscale(self, optimizer: Optimizer) -> None:
        if self._scaler is not None:
            self._scaler.unscale_(optimizer)


def _bind_replaced_methods(module: nn.Module) -> None:
    """Turn what lit_cp has put in place of the module's methods, such as `generate`, into methods again.

    Fabric's `mark_forward_method` refuses any other callable.
    """
    for name, replacement in vars(module).items():
        original = getattr(type(module), name, None)
        is_method = isinstance(replacement, MethodType)
        if name != "forward" and isinstance(original, FunctionType) and callable(replacement) and not is_method:
            vars(module)[name] = MethodType(wraps(original)(partial(_without_self, replacement)), module)


def _without_self(function: Callable[..., T], module: nn.Module, /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)
