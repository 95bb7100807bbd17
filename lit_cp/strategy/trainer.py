"""The strategy for Lightning's Trainer."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.rank_zero import rank_zero_info
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer import trainer as trainer_module
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.compile import _verify_strategy_supports_compile
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lit_cp.comm.agreement import agree, failing_together, gather_objects
from lit_cp.models.batches import require_same_batch
from lit_cp.models.parallelize import Parallelized, settle_ulysses_size
from lit_cp.strategy import checkpoint_files, checkpoint_state, gradients, loaders, preemption
from lit_cp.strategy.base import TRUE_DTYPES, ContextParallelBase
from lit_cp.strategy.hints import add_hint
from lit_cp.strategy.resume import ResumableEpochLoop, ResumingConnector
from lit_cp.transforms.outputs import ShardedOutput

_SAME_USE = "FSDP needs every rank to use the same parameters in a step: add 0 times the unused output to the loss."
_SAME_LENGTH = "Every rank must run the same batches and steps: give each data rank equally many batches."


class ContextParallelStrategy(ContextParallelBase, ModelParallelStrategy):  # type: ignore[misc]
    """Tensor and context parallelism for Trainer. The module, its DataLoader and its model stay as they are."""

    trainer: Trainer
    sharded: Parallelized
    model: Any
    lightning_module: Any

    # Set-up

    def _configure_launcher(self) -> None:
        self._check_launch()
        vars(trainer_module)["_verify_strategy_supports_compile"] = _allow_compiled_modules
        self._launcher = preemption.Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    def adapt(self, trainer: Any) -> None:
        """The changes that lit_cp makes to a Trainer's private parts."""
        self.trainer = trainer
        trainer.fit_loop.epoch_loop.__class__ = ResumableEpochLoop
        trainer._checkpoint_connector.__class__ = ResumingConnector
        trainer._data_connector.__class__ = loaders.PeerDataConnector
        trainer.predict_loop.__class__ = loaders.PeerPredictionLoop
        trainer._signal_connector.register_signal_handlers = lambda: None  # they save, and communicate, in the handler
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # FSDP would keep inference tensors, which a later fit cannot use
        precision = trainer.precision_plugin
        precision.clip_grad_by_norm = lambda optimizer, limit: self.step.clip_by_norm(optimizer, limit)
        precision.clip_grad_by_value = lambda optimizer, limit: self.step.clip_by_value(optimizer, limit)
        # Lightning refuses to clip for a fused optimizer, for the sake of a gradient scaler that is never used here.
        precision.clip_gradients = partial(Precision.clip_gradients, precision)
        precision._after_closure = partial(self._before_update, partial(type(precision)._after_closure, precision))

    def setup_environment(self) -> None:
        self._meet(self.lightning_module)
        self.lightning_module._device_mesh = self.device_mesh
        settle_ulysses_size(self.lightning_module, self.mesh, self.options)

    def setup(self, trainer: Trainer) -> None:
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if self.weight_loss_by_tokens is None:
            self.weight_loss_by_tokens = getattr(self.model, "weight_loss_by_tokens", False)
        if fitting and self.weight_loss_by_tokens and not self.model.automatic_optimization:
            raise ValueError(
                "weight_loss_by_tokens needs automatic optimization. Leave it off, and scale the loss yourself."
            )
        self.sharded = self._parallelize(self.model, trainer.precision)
        if fitting and self.weight_loss_by_tokens and not self.sharded.language_models:
            raise ValueError(
                "weight_loss_by_tokens counts a Hugging Face model's labels, and there is none. Leave it off."
            )
        _update_properties(self.model, device=self.root_device, dtype=TRUE_DTYPES.get(trainer.precision))
        rank_zero_info(f"lit_cp {self.describe(trainer.precision)}")
        self.step = gradients.Step(self.mesh)
        self._tokens, self._first_batch = 0, fitting
        self._uneven = ExitStack()
        self._in_step = True  # whether data ranks are known to run the same number of batches
        if fitting:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                gradients.allow_mixed_parameters(optimizer)
        self.setup_precision_plugin()
        for name in ("toggle_optimizer", "untoggle_optimizer"):
            setattr(self.model, name, partial(self._toggle, getattr(type(self.model), name)))

    def _toggle(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        method(self.model, *args, **kwargs)
        self.sharded.gate.copy_requires_grad()

    def teardown(self) -> None:
        if hasattr(self, "sharded"):
            self.sharded.gate.reshard()
        super().teardown()

    def on_exception(self, exception: BaseException) -> None:
        if hasattr(self, "sharded"):
            self.sharded.gate.abandon_step()
        where = f"on rank {self.global_rank}, in {self._whereabouts()}"
        add_hint(exception, self.options, where, self.timeout.total_seconds())

    # Data

    def process_dataloader(self, dataloader: Any) -> Any:
        loaders.seed_workers_alike(dataloader, self.mesh)
        loaders.protect_workers(dataloader)
        if self.trainer.state.fn == TrainerFn.FITTING and self.trainer.fit_loop._combined_loader is None:
            self._loop.opening_random = self._loop.random_state([dataloader])
        return dataloader

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        together = self._in_step and self.mesh.data.size() > 1
        with failing_together(self.mesh.world, f"a batch in {self._whereabouts()}") if together else nullcontext():
            require_same_batch(batch, self.mesh)
        if self._first_batch and self.trainer.training:
            self._first_batch = False
            loaders.warn_if_repeated(batch, self.mesh)
        return super().batch_to_device(batch, device, dataloader_idx)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduce(tensor, group, reduce_op)

    # Training

    @property
    def gradients_pending(self) -> bool:
        return bool(self.step.losses)

    def on_train_start(self) -> None:
        self._loop.resume_between_epochs()

    def between_batches(self) -> None:
        facts = {"the operation": "starting a training batch", "the place": self._whereabouts(with_batch=True)}
        decision = agree(
            self.mesh.world, facts, _SAME_LENGTH, 0 if self.gradients_pending else preemption.vote(self.trainer)
        )
        if decision:
            preemption.save_and_leave(self.trainer, decision)

    def on_train_end(self) -> None:
        self._loop.note_final_position()
        agree(self.mesh.world, {"the operation": "the end of training"}, _SAME_LENGTH)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._take_token_count()
        gate = self.sharded.gate
        output = gate(gate.without_writes, super().training_step, *args, **kwargs)
        return dict(output.eager) if isinstance(output, ShardedOutput) else output  # Lightning takes its "loss"

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        self.step.note_backward(closure_loss)
        if self.weight_loss_by_tokens:  # the step's total is not known yet; optimizer_step divides by it
            tokens = self._take_token_count()
            self._tokens += tokens
            closure_loss = closure_loss * tokens
        self.sharded.gate.before_backward(closure_loss)
        closure_loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        if self.mesh.data.size() > 1:
            unused = tuple(name for name, p in self.model.named_parameters() if p.requires_grad and p.grad is None)
            agree(
                self.mesh.world, {"the operation": "backward", "the parameters without a gradient": unused}, _SAME_USE
            )
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def weighted_closure() -> Any:
            loss, found = closure(), gradients.gradients_of(optimizer)
            if self.weight_loss_by_tokens and found:
                gradients.scale(found, self._token_weight())
            self._tokens = 0
            return loss

        result = super().optimizer_step(optimizer, weighted_closure, model, **kwargs)
        self.sharded.gate.after_update()
        return result

    def _before_update(self, hooks_and_clipping: Callable[..., None], model: Any, optimizer: Optimizer) -> None:
        hooks_and_clipping(model, optimizer)
        what = f"The loss or a gradient at step {self.trainer.global_step}"
        consequence = "training stops before it reaches the weights"
        self.step.finish(optimizer, what, consequence, may_be_mended=not model.automatic_optimization)

    def _take_token_count(self) -> int:
        tokens = sum(head.trained_tokens for head in self.sharded.heads)
        for head in self.sharded.heads:
            head.trained_tokens = 0
        return tokens

    def _token_weight(self) -> float:
        """Undoes Lightning's mean over accumulation and FSDP's over data ranks, and divides by all the tokens."""
        if not any(head.saw_labels for head in self.sharded.heads):
            raise ValueError("weight_loss_by_tokens needs the loss from model(..., labels=...).loss. Leave it off.")
        total = sum(gather_objects(self._tokens, self.mesh.data))
        return self.trainer.accumulate_grad_batches * self.mesh.data.size() / max(total, 1)

    # Evaluation

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.sharded.gate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.sharded.gate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        predictions = self.sharded.gate(super().predict_step, *args, **kwargs)
        return apply_to_collection(predictions, ShardedOutput, ShardedOutput.gathered, allow_frozen=True)

    def on_validation_start(self) -> None:
        self._start_evaluation(self.trainer._active_loop.max_batches)  # type: ignore[union-attr]

    on_test_start = on_predict_start = on_validation_start

    def on_validation_end(self) -> None:
        self._uneven.close()
        self._in_step = True

    on_test_end = on_predict_end = on_validation_end

    def _start_evaluation(self, batch_counts: Any) -> None:
        """FSDP gathers weights with the other data ranks at each batch, which would hang if their counts differ."""
        self._count_samples_once(self.model)
        counts = gather_objects(list(batch_counts), self.mesh.data)
        if len(counts) > 1 and any(other != counts[0] or math.inf in other for other in counts):
            self._in_step = False
            self._uneven.enter_context(self.sharded.gate.holding_everything())

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.sharded.gate.reshard()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return checkpoint_state.optimizer_state(self.model, optimizer, self._save_distributed_checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(filepath):
            raise ValueError(
                f"Checkpoints go to a folder that all nodes share, with no storage_options; got {filepath}."
            )
        sharded, weights = self._save_distributed_checkpoint, {"state_dict": checkpoint.pop("state_dict")}
        states = checkpoint.pop("optimizer_states", []) if sharded else []
        optimizers = {f"optimizer_{index}": state for index, state in enumerate(states)}
        checkpoint_state.save(
            Path(self.broadcast(filepath)), self.model, self.mesh, weights, optimizers, checkpoint, sharded
        )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        optimizers = {f"optimizer_{index}": optimizer for index, optimizer in enumerate(self.optimizers) if fitting}
        path, strict = Path(checkpoint_path), self.lightning_module.strict_loading
        self.sharded.gate.after_update()
        return checkpoint_state.load(path, self.mesh, "state_dict", self.model, optimizers, strict, weights_only)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            checkpoint_files.remove(Path(filepath))

    @property
    def _loop(self) -> ResumableEpochLoop:
        return self.trainer.fit_loop.epoch_loop  # type: ignore[return-value]

    def _whereabouts(self, with_batch: bool = False) -> str:
        stage = self.trainer.state.stage.value if self.trainer.state.stage else "set-up"
        place = f"{stage} at epoch {self.trainer.current_epoch}, step {self.trainer.global_step}"
        return f"{place}, batch {self._loop.batch_progress.current.ready}" if with_batch else place


def _allow_compiled_modules(module: Any, strategy: Any) -> None:
    """Lightning checks a compiled module against a fixed list of strategies, before any of them can speak."""
    if not isinstance(strategy, ContextParallelStrategy):
        _verify_strategy_supports_compile(module, strategy)
