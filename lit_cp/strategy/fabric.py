"""The strategy for Lightning Fabric.

The user writes the loop, so the rank syncs and the check of the gradients stand in the calls that such a loop makes:
`backward`, `optimizer.step`, clipping and saving. Pre-emption and resuming the data are left to that loop.
"""

from collections.abc import Callable
from typing import Any

from lightning.fabric.strategies import ModelParallelStrategy
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lit_cp.checkpoint import finding
from lit_cp.checkpoint import state as checkpoint_state
from lit_cp.checkpoint.location import Location
from lit_cp.compat.lightning_compat import Stateful
from lit_cp.models.parallelize import Parallelized, parallelized
from lit_cp.strategy import gradients, loaders, scaler
from lit_cp.strategy.base import ContextParallelBase
from lit_cp.strategy.optimizers import prepare, reading_whole_values


class FabricContextParallelStrategy(ContextParallelBase, ModelParallelStrategy):  # type: ignore[misc]
    """Tensor and context parallelism for Fabric, with the arguments of `ContextParallelStrategy`.

    `parallelize_fn(module, device_mesh)` runs first, as a LightningModule's `configure_model` would.
    """

    def __init__(
        self, *args: Any, parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None, **kwargs: Any
    ) -> None:
        self._user_parallelize = parallelize_fn or (lambda module, mesh: module)
        self._sharded: list[Parallelized] = []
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
        self._meet()
        self._scaler = scaler.install(self.precision, self.mesh)
        self.step = gradients.Step(self.mesh, self.rank_sync, is_scaled=self._scaler is not None)
        self.precision.convert_module = lambda module: module  # type: ignore[method-assign]  # parallelize casts it

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Shard a module in place, after the user's `parallelize_fn`."""
        if parallelized(module) is None:
            module = self._user_parallelize(module, self.device_mesh)
        self._sharded.append(self._parallelize(module, self.precision.precision))
        rank_zero_info(f"lit_cp {self.describe(self.precision.precision)}")
        return module

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        """Shard a module, and point the optimizers at the parameters that replace those they were built on."""
        if any(optimizer.state for optimizer in optimizers):
            raise ValueError("This optimizer already has state. Set it up first, and then restore it with fabric.load.")
        names = {parameter: name for name, parameter in module.named_parameters()}
        module = self.setup_module(module)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["params"] = [module.get_parameter(names[p]) if p in names else p for p in group["params"]]
        return module, [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Prepare an optimizer for sharded parameters. One that holds any other parameter is refused."""
        current = set()
        for sharded in self._sharded:
            sharded.fsdp_root.reshard()
            current |= set(sharded.fsdp_root.root.parameters())
        if any(parameter not in current for group in optimizer.param_groups for parameter in group["params"]):
            raise ValueError(
                "The optimizer has parameters that are not those of a sharded module, and would not be trained. Call "
                "fabric.setup(model, optimizer), or build the optimizer right after fabric.setup_module(model)."
            )
        prepare(optimizer)
        return optimizer

    def process_dataloader(self, dataloader: Any) -> Any:
        """Wrap a loader so that peers compare each batch."""
        loaders.seed_workers_alike(dataloader, self.mesh)
        return loaders.CheckedLoader(dataloader, self.mesh)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """All-reduce a tensor. A sum counts each sample once, not once for each peer."""
        return self._reduce(tensor, group, reduce_op)

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        """Run backward, once the ranks have checked that all of them are about to."""
        self.rank_sync.before("backward")
        self.step.note_backward()
        super().backward(tensor, module, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """Take an optimizer step, or raise on every rank if a gradient is not finite."""
        self._unscale(optimizer)
        self.step.finish(optimizer, "A gradient", "the step was not taken", may_be_mended=True)
        with reading_whole_values(optimizer):
            result = super().optimizer_step(optimizer, **kwargs)
        for sharded in self._sharded:
            sharded.fsdp_root.after_update()
        self.share_random_stream()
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

    def _unscale(self, optimizer: Optimizer) -> None:
        if self._scaler is not None:
            self._scaler.unscale_(optimizer)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        """Save one sharded module, any optimizers and the rest of `state`, all or nothing. Every rank must call it."""
        if storage_options is not None or filter is not None:
            raise ValueError("lit_cp's checkpoints take neither storage_options nor a filter. Leave them out.")
        self.rank_sync.before_use("fabric.save()")
        key, module, optimizers = _parts(state)
        sharded = self._save_distributed_checkpoint
        weights = get_model_state_dict(module, options=StateDictOptions(full_state_dict=not sharded, cpu_offload=True))
        states = {name: checkpoint_state.optimizer_state(module, each, sharded) for name, each in optimizers.items()}
        others = {name: x for name, x in state.items() if name != key and name not in optimizers}
        rest = {name: x.state_dict() if isinstance(x, Stateful) else x for name, x in others.items()}
        location = Location.of(self.broadcast(path))
        gradients.require_finite_weights(module, optimizers.values(), self.mesh, f"{location} was not written")
        checkpoint_state.save(location, module, self.mesh, {key: weights}, states, rest, sharded)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        """Fill `state` in place from a checkpoint of any mesh, and return the entries that it did not ask for."""
        if not isinstance(state, dict):
            return super().load_checkpoint(path, state, strict, weights_only)
        key, module, optimizers = _parts(state)
        checkpoint = finding.at(Location.of(self.broadcast(path)), self.mesh.world)
        rest = checkpoint_state.unpickle(checkpoint, self.mesh, weights_only)
        checkpoint_state.load(checkpoint, rest, self.mesh, key, module, optimizers, strict)
        for name in state.keys() - optimizers.keys() - {key}:
            if name not in rest and strict:
                raise KeyError(f"{path} holds no {name!r}. Leave it out of the state, or pass strict=False.")
            if name in rest and isinstance(state[name], Stateful):
                state[name].load_state_dict(rest.pop(name))
            elif name in rest:
                state[name] = rest.pop(name)
        rest.pop("lit_cp", None)
        return rest


def _parts(state: dict[str, Any]) -> tuple[str, nn.Module, dict[str, Optimizer]]:
    """Split a state into the sharded module's key, that module, and the optimizers by their keys."""
    sharded = {key: done for key, x in state.items() if isinstance(x, nn.Module) and (done := parallelized(x))}
    if len(sharded) != 1:
        raise ValueError(
            f"A checkpoint holds one module that went through fabric.setup, but this state has {len(sharded)}."
        )
    ((key, done),) = sharded.items()
    done.fsdp_root.reshard()
    return key, state[key], {name: x for name, x in state.items() if isinstance(x, Optimizer)}
