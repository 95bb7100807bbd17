"""The strategy for Lightning's Trainer."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lit_cp.comm.agreement import agree, failing_together, gather_objects
from lit_cp.models.batches import require_same_batch
from lit_cp.models.parallelize import Parallelized, expect_attention
from lit_cp.strategy import gradients, loaders, preemption, private, signals
from lit_cp.strategy.base import TRUE_DTYPES, ContextParallelBase
from lit_cp.strategy.checkpoints import finding, folder, settings, state, writing
from lit_cp.strategy.checkpoints.connector import ResumingConnector
from lit_cp.strategy.checkpoints.location import Location, PathOrUrl
from lit_cp.strategy.checkpoints.manifest import CheckpointError
from lit_cp.strategy.checkpoints.resume import ResumableEpochLoop
from lit_cp.strategy.hints import add_hint
from lit_cp.strategy.startup import Startup
from lit_cp.transforms.outputs import ShardedOutput

_SAME_USE = "FSDP needs every rank to use the same parameters in a step: add 0 times the unused output to the loss."
_SAME_LENGTH = "Every rank must run the same batches and steps: give each data rank equally many batches."
_SHARE = "Choose a folder or a URL that all nodes share, as default_root_dir or the checkpoints' dirpath."


class ContextParallelStrategy(ContextParallelBase, ModelParallelStrategy):  # type: ignore[misc]
    """Tensor and context parallelism for Trainer. The module, its DataLoader and its model stay as they are."""

    trainer: Trainer
    sharded: Parallelized
    model: Any
    lightning_module: Any
    startup = Startup(timedelta())  # not entered, until a Trainer runs
    _settings: dict[str, Any] | None = None  # of the latest fit

    # Set-up

    def _configure_launcher(self) -> None:
        self._check_launch()
        private.allow_compiled_modules(ContextParallelStrategy)
        self._launcher = preemption.Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    def adapt(self, trainer: Any, until_done: ExitStack) -> None:
        """The changes that lit_cp makes to a Trainer's private parts. `until_done` closes as this call of it ends."""
        self.trainer, self._until_done = trainer, until_done
        self._held: list[Location] = []
        for kind in (ResumableEpochLoop, loaders.PeerDataConnector, loaders.PeerPredictionLoop):
            private.swap_in(trainer, kind)
        self._connector = private.swap_in(trainer, ResumingConnector)
        private.drop_signal_handlers(trainer)
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # FSDP would keep inference tensors, which a later fit cannot use
        precision = trainer.precision_plugin
        precision.clip_grad_by_norm = lambda optimizer, limit: self.step.clip_by_norm(optimizer, limit)
        precision.clip_grad_by_value = lambda optimizer, limit: self.step.clip_by_value(optimizer, limit)
        # Lightning refuses to clip for a fused optimizer, for the sake of a gradient scaler that is never used here.
        precision.clip_gradients = partial(Precision.clip_gradients, precision)
        private.after_clipping(precision, self._before_update)

    def setup_environment(self) -> None:
        self._meet(self.lightning_module)
        self.startup = Startup(self.timeout)
        self._until_done.enter_context(self.startup)
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._until_done.enter_context(signals.listening_for_ctrl_c(speak=self.is_global_zero))
        private.give_device_mesh(self.lightning_module, self.device_mesh)
        expect_attention(self.lightning_module, self.mesh)

    def setup(self, trainer: Trainer) -> None:
        self.startup.meet()
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint) and callback.dirpath:
                    self._claim_folder(callback, callback.dirpath)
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
        private.update_properties(self.model, device=self.root_device, dtype=TRUE_DTYPES.get(trainer.precision))
        rank_zero_info(f"lit_cp {self.describe(trainer.precision)}")
        self.step = gradients.Step(self.mesh)
        self._tokens, self._first_batch = 0, fitting
        self._uneven = ExitStack()
        self._in_step = True  # whether data ranks are known to run the same number of batches
        if fitting:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                gradients.allow_mixed_parameters(optimizer)
            self._settings = settings.describe_run(trainer)
        self.setup_precision_plugin()
        for name in ("toggle_optimizer", "untoggle_optimizer"):
            setattr(self.model, name, partial(self._toggle, getattr(type(self.model), name)))

    def hold(self, path: PathOrUrl, names: str | None = None) -> None:
        """Keep other jobs out of a folder, or off some `names` in it, until this `fit` ends. All ranks call it."""
        lock = self.broadcast(folder.lock_file(Location.of(path), names))
        if lock not in self._held:
            self._until_done.enter_context(folder.locked(lock, self.mesh.world))
            self._held.append(lock)

    def _claim_folder(self, callback: ModelCheckpoint, path: PathOrUrl) -> None:
        """Jobs that give their checkpoints names of their own, as a sweep does, may share a folder."""
        self.hold(path, None if callback.save_last else callback.filename)
        if self.world_size > 1 and (fault := folder.why_not_shared(Location.of(path), self.mesh.world)):
            if self._save_distributed_checkpoint and (callback.save_last or callback.save_top_k):
                raise OSError(f"{fault}, so no checkpoint could be saved. {_SHARE}")
            rank_zero_warn(f"{fault}, so this job could not resume from there. {_SHARE}")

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

    # Lightning's own collectives, which in set-up may be waiting for a rank that has failed

    def barrier(self, name: str | None = None) -> None:
        self.startup.meet()
        super().barrier(name)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self.startup.meet()
        return super().broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is None:
            self.startup.meet()
        return self._reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group is None:
            self.startup.meet()
        return super().all_gather(tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        self.startup.meet()
        return super().reduce_boolean_decision(decision, all)

    # Data

    def process_dataloader(self, dataloader: Any) -> Any:
        loaders.seed_workers_alike(dataloader, self.mesh)
        loaders.protect_workers(dataloader)
        if self.trainer.state.fn == TrainerFn.FITTING and not private.training_loaders(self.trainer):
            self._loop.opening_random = self._loop.random_state([dataloader])
        return dataloader

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self.trainer.training:
            self.startup.end()  # every rank has its first batch
        together = self._in_step and self.mesh.data.size() > 1
        with failing_together(self.mesh.world, f"a batch in {self._whereabouts()}") if together else nullcontext():
            require_same_batch(batch, self.mesh)
        if self._first_batch and self.trainer.training:
            self._first_batch = False
            loaders.warn_if_repeated(batch, self.mesh)
        return super().batch_to_device(batch, device, dataloader_idx)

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
        self.startup.end()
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

    def _before_update(self, model: LightningModule, optimizer: Optimizer) -> None:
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
        self.startup.meet() if self.trainer.sanity_checking else self.startup.end()
        self._start_evaluation(private.evaluation_batches(self.trainer))

    on_test_start = on_predict_start = on_validation_start

    def on_validation_end(self) -> None:
        self._uneven.close()
        self._in_step = True

    on_test_end = on_predict_end = on_validation_end

    def _start_evaluation(self, batch_counts: list[int | float]) -> None:
        """FSDP gathers weights with the other data ranks at each batch, which would hang if their counts differ."""
        self._count_samples_once(self.model)
        counts = gather_objects(batch_counts, self.mesh.data)
        if len(counts) > 1 and any(other != counts[0] or math.inf in other for other in counts):
            self._in_step = False
            self._uneven.enter_context(self.sharded.gate.holding_everything())

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.sharded.gate.reshard()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state.optimizer_state(self.model, optimizer, self._save_distributed_checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathOrUrl, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise ValueError("Checkpoints take no storage_options. Give a URL's options in fsspec's own configuration.")
        sharded, weights = self._save_distributed_checkpoint, {"state_dict": checkpoint.pop("state_dict")}
        states = checkpoint.pop("optimizer_states", []) if sharded else []
        optimizers = {f"optimizer_{index}": each for index, each in enumerate(states)}
        path = Location.of(self.broadcast(filepath))
        state.save(path, self.model, self.mesh, weights, optimizers, checkpoint, sharded, self._settings)

    def load_checkpoint(self, checkpoint_path: PathOrUrl, weights_only: bool | None = None) -> dict[str, Any]:
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        optimizers = {f"optimizer_{index}": optimizer for index, optimizer in enumerate(self.optimizers) if fitting}
        checkpoint = self._connector.checked or finding.at(Location.of(checkpoint_path), self.mesh.world)
        rest = state.unpickle(checkpoint, self.mesh, weights_only)
        changes = "; ".join(self._changes_since(rest)) if fitting else ""
        self.sharded.gate.after_update()
        try:
            state.load(checkpoint, rest, self.mesh, "state_dict", self.model, optimizers, self.model.strict_loading)
        except CheckpointError as error:
            if changes:
                raise CheckpointError(f"{error} Since it was written: {changes}.") from error
            raise
        if changes:
            rank_zero_warn(
                f"This is not the run that wrote {checkpoint.path}: {changes}. The weights, the optimizer's state and "
                "the count of batches in the epoch still come from that checkpoint."
            )
        return rest

    def _changes_since(self, saved: dict[str, Any]) -> list[str]:
        with failing_together(self.mesh.world, "comparing a checkpoint's settings"):
            data = settings.changed_data(saved, self.trainer) if self.is_global_zero else []
            changes = settings.changed_run(saved, self._settings or {}, self.model) + data
        self._loop.changed_data = self.broadcast(data)
        return changes

    def remove_checkpoint(self, filepath: PathOrUrl) -> None:
        if self.is_global_zero:
            writing.remove(Location.of(filepath))

    @property
    def _loop(self) -> ResumableEpochLoop:
        return self.trainer.fit_loop.epoch_loop  # type: ignore[return-value]

    def _whereabouts(self, with_batch: bool = False) -> str:
        stage = self.trainer.state.stage.value if self.trainer.state.stage else "set-up"
        place = f"{stage} at epoch {self.trainer.current_epoch}, step {self.trainer.global_step}"
        return f"{place}, batch {self._loop.batch_progress.current.ready}" if with_batch else place
