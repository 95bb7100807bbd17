"""The strategy for Lightning's Trainer.

Lightning calls it in this order. The launcher calls `attach`, which patches the Trainer. `setup_environment` joins the
ranks, the user's `setup` and `configure_model` run, and `setup` shards the module and makes the optimizers. Each
training batch then passes through `between_batches`, `batch_to_device`, `training_step` and `backward`, and a step's
last batch through `optimizer_step` and `before_update` too.

The user's hooks run between all of these, and may use the model on one rank alone. So each collective that follows the
user's code is preceded by a rank sync (see `sync_points.py`). A steady step has four: before the batch is read, before
the step, before the model's forward pass and before backward. With several data ranks a fifth follows backward. What
decides whether a rank syncs, and in which group, must be the same on every rank.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.manifest import Contents
from lit_cp.compat import lightning_compat
from lit_cp.distributed.rank_sync import agree, gather_objects, on_first_rank
from lit_cp.models.parallelize import Parallelized, expect_attention
from lit_cp.parallel.expert_parallel import BalancedOver
from lit_cp.parallel.forward_state import ForwardState
from lit_cp.parallel.outputs import ShardedOutput
from lit_cp.strategy import (
    callback_copies,
    gradients,
    jobs,
    loaders,
    logged_values,
    metrics,
    optimizers,
    patches,
    preemption,
    random_streams,
    run_settings,
    scaler,
    signals,
)
from lit_cp.strategy.base import TRUE_DTYPES, ContextParallelBase
from lit_cp.strategy.fits import Fit
from lit_cp.strategy.hints import add_hint
from lit_cp.strategy.peer_batches import TrainerBatches
from lit_cp.strategy.peer_losses import LocalLosses
from lit_cp.strategy.resume_loop import ResumableEpochLoop
from lit_cp.strategy.startup import Startup
from lit_cp.strategy.sync_points import SAME_STEPS
from lit_cp.strategy.timed_saves import TimedSaves
from lit_cp.strategy.trainer_checkpoints import TrainerCheckpoints

_SAME_USE = "FSDP needs every rank to use the same parameters in a step: add 0 times the unused output to the loss."
_SAME_COPIES = "A callback's copy of the module is sharded with it, so make the copy on every rank."
_SAVE_FAILED = 100  # a vote above those of the signals
# The hooks that can run between the start of backward and the gradients' norm.
_CALLBACK_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS = (*_CALLBACK_HOOKS, "backward", "optimizer_step", "configure_gradient_clipping", "clip_gradients")


class _Report(NamedTuple):
    """What a rank tells the others before each training batch."""

    vote: int  # 0 to go on, or a reason to stop; the highest wins
    random_checksum: bytes  # of the global generators' states, which peers must share
    save_may_be_due: bool  # by this rank's clock; see `timed_saves.py`
    has_gradient_hooks: bool  # if any rank has, all must sync before the gradients' norm


class ContextParallelStrategy(ContextParallelBase, TrainerCheckpoints, ModelParallelStrategy):  # type: ignore[misc]
    """Tensor and context parallelism for Trainer. The module, its DataLoader and its model stay as they are."""

    trainer: Trainer
    sharded: Parallelized
    attempt: jobs.Attempt  # once the ranks have met
    model: Any
    lightning_module: Any

    @property
    def startup(self) -> Startup:
        """The meetings that pass one rank's error in set-up to the others."""
        return self.rank_sync.startup

    # Set-up

    def _configure_launcher(self) -> None:
        self._check_launch()
        lightning_compat.allow_compiled_modules(ContextParallelStrategy)
        self._launcher = preemption.Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    def attach(self, trainer: Trainer, until_done: ExitStack) -> None:
        """Begin one call of `fit`, `validate`, `test` or `predict`. `until_done` is closed when that call ends."""
        self.trainer = trainer
        self._until_done = until_done
        self._uneven = ExitStack()  # open while data ranks evaluate different numbers of batches
        self._updating = ExitStack()  # open while the optimizer updates the weights
        self._connector = patches.patch_trainer(trainer, self)

    def setup_environment(self) -> None:
        """Join the ranks and build the mesh, before the user's `setup` and `configure_model` hooks run."""
        with random_streams.without_reseeding():
            self._meet(self.lightning_module)
        self.rank_sync.reset()
        self.attempt = jobs.this_attempt(self.mesh.world)
        self._batches = TrainerBatches(self.mesh, self.rank_sync)
        self._until_done.enter_context(metrics.syncing_over_data_ranks(self.mesh))
        self.rank_sync.startup = Startup(self.timeout)
        self._until_done.enter_context(self.startup)
        self._require_loggers_buckets()
        self._spare_folder_warnings()
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._until_done.enter_context(signals.listening_for_ctrl_c(speak=self.is_global_zero))
        lightning_compat.give_device_mesh(self.lightning_module, self.device_mesh)
        expect_attention(self.lightning_module, self.mesh)
        self._copy_finder = callback_copies.CopyFinder(self.lightning_module)  # before the callbacks' setup hooks
        self._until_done.callback(self._copy_finder.remove_tags)

    def setup(self, trainer: Trainer) -> None:
        """Shard the module and the callbacks' copies of it and, for a fit, make the optimizers."""
        self.startup.meet()
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            self._prepare_checkpoints(trainer)
        if self.weight_loss_by_tokens is None:
            self.weight_loss_by_tokens = getattr(self.model, "weight_loss_by_tokens", False)
        if fitting and self.weight_loss_by_tokens and not self.model.automatic_optimization:
            raise ValueError(
                "weight_loss_by_tokens needs automatic optimization. Leave it off, and scale the loss yourself."
            )
        held = logged_values.held_by(trainer.callbacks)  # type: ignore[attr-defined]
        copied = self._copy_finder.find(held)  # first, since it compares values that sharding changes
        self.sharded = self._parallelize(self.model, trainer.precision)
        agree(self.mesh.world, {"the operation": "set-up", "callbacks' copies": len(copied)}, _SAME_COPIES)
        for each in copied:
            callback_copies.shard(each, self.rank_sync)
        logged_values.count_batches_once(held, self.mesh)
        self._has_local_losses = LocalLosses()
        if fitting and self.weight_loss_by_tokens and not self.sharded.language_models:
            raise ValueError(
                "weight_loss_by_tokens counts a Hugging Face model's labels, and there is none. Leave it off."
            )
        lightning_compat.update_properties(
            self.model, device=self.root_device, dtype=TRUE_DTYPES.get(trainer.precision)
        )
        rank_zero_info(f"lit_cp {self.describe(trainer.precision)}")
        self._scaler = scaler.install(self.precision_plugin, self.mesh)
        self.step = gradients.Step(self.mesh, self.rank_sync, is_scaled=self._scaler is not None)
        self._tokens = 0  # in this data rank's loss masks, since the last optimizer step
        self._all_tokens = 0  # the same, summed over the data ranks
        self._token_unit = 1.0  # what a loss's token count is divided by, to keep fp16 gradients in range
        self._has_gradient_hooks = True  # until the ranks have compared, before the first batch
        if fitting:
            self._models_at_start = on_first_rank(self.mesh.world, partial(run_settings.describe_start, self.model))
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                optimizers.prepare(optimizer)
            self._settings = run_settings.describe_run(trainer)
            if self.options.cpu_offload:
                self.startup.meet()  # configure_optimizers may have failed on another rank
                self._require_room_for_offload(self.model, trainer.precision, self.optimizers)
            self._reserve_for_saves()
            self.timed_saves = TimedSaves(trainer.callbacks)  # type: ignore[attr-defined]
        self.setup_precision_plugin()
        patches.patch_module_and_callbacks(trainer, self, self._until_done)

    def teardown(self) -> None:
        """Free any gathered weights, so that the module holds only shards when the run returns."""
        if hasattr(self, "sharded"):
            self.sharded.fsdp_root.reshard()
        super().teardown()

    def on_exception(self, exception: BaseException) -> None:
        """Leave the module fit for another run, and add to the error what the user can do about it."""
        if hasattr(self, "sharded"):
            self._uneven.__exit__(type(exception), exception, None)
            self.sharded.fsdp_root.abandon_step()
            self.rank_sync.reset()
        where = f"on rank {self.global_rank}, in {self._place()}"
        add_hint(exception, self.options, where, self.timeout.total_seconds())

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """All-reduce a logged value. A sum counts each sample once, not once for each peer."""
        return self._reduce(tensor, group, reduce_op)

    # Data

    def process_dataloader(self, dataloader: object) -> object:
        """Seed a loader's workers alike on peers, and let them survive the signals that lead to a save."""
        loaders.seed_workers_alike(dataloader, self.mesh)
        owners = (self.lightning_module, self.trainer.datamodule)  # type: ignore[attr-defined]
        hooks = [owner.on_before_batch_transfer for owner in owners if owner is not None]
        self._batches.add_loader(dataloader, hooks, self.trainer.training)
        loaders.protect_workers(dataloader)
        if self.trainer.state.fn == TrainerFn.FITTING and not lightning_compat.training_loaders(self.trainer):
            self._loop.opening_random = self._loop.random_state([dataloader])
        return dataloader

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> object:
        """Move a batch to the device, after taking the checksum that peers compare."""
        if self.trainer.training:
            self.startup.end()  # every rank has its first batch
        elif self.rank_sync.in_step:
            self.startup.meet()
        batch = self._batches.read(batch, self.trainer.training)
        return super().batch_to_device(batch, device, dataloader_idx)

    # Training

    @property
    def gradients_pending(self) -> bool:
        """Whether a backward pass has run since the last optimizer step, as during gradient accumulation."""
        return bool(self.step.losses)

    def on_train_start(self) -> None:
        """Restore the loaders and random streams of a checkpoint that was saved between two epochs."""
        self._loop.resume_between_epochs()

    def between_batches(self) -> int:
        """Settle, in one rank sync, all that must be settled before a batch is read. Returns what to `act_on`.

        It precedes the read, so that a checkpoint saved now holds the loader's position before that batch.
        """
        facts = {"the operation": "starting a training batch", "the place": self._place(with_batch=True)}
        vote = 0 if self.gradients_pending else preemption.vote(self.trainer)  # a checkpoint holds no gradients
        if self._background is not None and self._background.error is not None:
            vote = _SAVE_FAILED
        random_checksum = random_streams.state_checksum(self.mesh)
        mine = _Report(vote, random_checksum, self.timed_saves.vote(), self._finds_gradient_hooks())
        reports = self.rank_sync.among_all(facts, SAME_STEPS, mine)
        self.rank_sync.between_steps = True
        self.step.is_synced = False
        # Dropout over shards of unequal length moves the peers' streams apart, and the loader may draw from them.
        self._batches.share_random_stream([report.random_checksum for report in self.rank_sync.of_peers(reports)])
        self.timed_saves.are_asked = any(report.save_may_be_due for report in reports)
        self._has_gradient_hooks = any(report.has_gradient_hooks for report in reports)
        return max(report.vote for report in reports)

    def act_on(self, decision: int) -> None:
        """Stop, if any rank has voted to: raise a background save's error, or save and exit after a signal."""
        if decision == _SAVE_FAILED:
            self.wait_for_checkpoints()  # which raises
        elif decision:
            preemption.save_and_leave(self.trainer, decision)

    def _finds_gradient_hooks(self) -> bool:
        """Whether the user's code runs between backward and the gradients' norm, where it may use the model alone."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return (
            not self.model.automatic_optimization
            or not type(self.precision_plugin).__module__.startswith("lightning.")
            or _overrides(self, ContextParallelStrategy, ("backward", "post_backward", "optimizer_step"))
            or _overrides(self.model, LightningModule, _MODULE_HOOKS)
            or any(_overrides(callback, Callback, _CALLBACK_HOOKS) for callback in callbacks)
        )

    def on_train_end(self) -> None:
        """Check that all ranks have finished, wait for background saves, and answer a signal that is still pending."""
        self.startup.end()
        self._loop.note_final_position()
        self.rank_sync.make_due()
        self.rank_sync.among_all({"the operation": "the end of training"}, SAME_STEPS, None)
        self.rank_sync.between_steps = False
        self.end_background()
        # No further batch will ask about a signal from the last step, the last validation or the wait just above.
        votes = gather_objects(preemption.vote(self.trainer), self.mesh.world)
        self.act_on(max(votes))

    def _run_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a training, validation, test or prediction step, with the FSDP root's parameters gathered."""
        # One sync compares the batch, and the random streams, from which a hook may have drawn on one rank alone.
        random_checksum = random_streams.state_checksum(self.mesh)
        args, checksums = self._batches.compare(args, self.trainer.training, "starting a step", random_checksum)
        self.rank_sync.between_steps = False
        self._batches.share_random_stream(checksums)
        return self.sharded.fsdp_root.step(step, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `training_step`, and note whether it wrote to a gathered weight, which would be lost."""
        self._take_token_count()  # drops those of any pass outside a training step
        fsdp_root = self.sharded.fsdp_root
        with self._balancing_experts():
            output = self._run_step(partial(fsdp_root.without_writes, super().training_step), *args, **kwargs)
        # Reading the answer now would wait for the device, so it goes with the gradients' norm, if that will be read.
        reads_norm = self.model.automatic_optimization and self._scaler is None
        if reads_norm and (written := fsdp_root.take_written()) is not None:
            self.step.writes.append(written)
        return dict(output.eager) if isinstance(output, ShardedOutput) else output  # Lightning takes its "loss"

    @contextmanager
    def _balancing_experts(self) -> Iterator[None]:
        """Where the data ranks' batches count as one, let them do so in the routers' auxiliary loss too."""
        if not self.weight_loss_by_tokens or self.mesh.data.size() == 1:
            yield
            return
        with ForwardState.adding(balanced := BalancedOver(self.mesh.data)):
            yield
        if balanced.is_missed:
            raise ValueError(
                "weight_loss_by_tokens makes the data ranks' batches count as one, but this model's auxiliary loss for "
                "its routers has a formula or a forward of its own, which lit_cp cannot sum over them. Pass "
                "weight_loss_by_tokens=False, or use one data rank."
            )

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Run backward, with the loss weighted by its tokens if `weight_loss_by_tokens` is on."""
        self.rank_sync.losses.add(closure_loss, self.trainer.precision, self._has_local_losses(self.model))
        with self.rank_sync.around_backward():
            return self._backward(closure_loss, optimizer, *args, **kwargs)

    def _backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        if self.weight_loss_by_tokens:  # the step's total is not known yet; optimizer_step divides by it
            tokens = self._take_token_count()
            if self._scaler is not None and not self.gradients_pending:  # fp16 has no room for a sum over tokens
                self._token_unit = max(*gather_objects(tokens, self.mesh.data), 1)
            self._tokens += tokens
        self.step.note_backward(closure_loss)
        if self.weight_loss_by_tokens:
            closure_loss = closure_loss * (tokens / self._token_unit)
        self.sharded.fsdp_root.before_backward(closure_loss)
        closure_loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        self._all_tokens = self._after_backward()
        # Without such hooks none of the user's code runs before the gradients' norm, which then needs no sync.
        self.step.is_synced = not self._has_gradient_hooks
        return closure_loss

    def _after_backward(self) -> int:
        """Check that all data ranks used the same parameters. Returns their labelled tokens in this step so far."""
        if self.mesh.data.size() == 1:
            return self._tokens
        unused = tuple(name for name, p in self.model.named_parameters() if p.requires_grad and p.grad is None)
        facts = {"the operation": "the end of backward", "the parameters without a gradient": unused}
        counts = self.rank_sync.among_all(facts, _SAME_USE, self._tokens, after_user_code=self._has_gradient_hooks)
        self.rank_sync.between_steps = self.model.automatic_optimization  # otherwise this is inside the step
        return sum(counts[:: self.mesh.peers.size()])  # peers count the same tokens, so take one from each group

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Take an optimizer step, and rescale the gradients once its closure has run forward and backward."""

        def weighted_closure() -> Any:
            self._updating.close()  # an optimizer may call this again
            loss = closure()
            if self.weight_loss_by_tokens and gradients.gradients_of(optimizer):
                gradients.scale(optimizer, self._token_weight())
            self._tokens = self._all_tokens = 0
            if self._scaler is not None and (loss is not None or not self.model.automatic_optimization):
                self._scaler.unscale_(optimizer)  # Lightning would leave that to a fused optimizer
                self.step.note_backward()
            return loss

        with self._updating:
            result = super().optimizer_step(optimizer, weighted_closure, model, **kwargs)
        self.rank_sync.losses.make_due()
        self.sharded.fsdp_root.after_update()
        return result

    def before_update(self, model: LightningModule, optimizer: Optimizer) -> None:
        """Refuse a non-finite loss or gradient. It runs after the hooks and clipping, just before the update."""
        what = f"The loss or a gradient at step {self.trainer.global_step}"
        consequence = "training stops before it reaches the weights"
        self.step.finish(optimizer, what, consequence, may_be_mended=not model.automatic_optimization)
        self._updating.enter_context(optimizers.updating_shards(optimizer))

    def save_checkpoint(self, checkpoint: Contents, filepath: str | Path, storage_options: object = None) -> None:
        """Write a checkpoint, unless peers have trained on different losses. Every rank must call it."""
        self.rank_sync.make_due()
        self.rank_sync.among_all({"the operation": "saving a checkpoint"}, SAME_STEPS, None)
        if (fit := self.latest_fit) is not None:
            origin = fit.record(Location.of(filepath), self._has_reached_its_limit() and not self._loop.is_preempted)
            checkpoint = {**checkpoint, "lit_cp": {"origin": origin, "models_at_start": self._models_at_start}}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _has_reached_its_limit(self) -> bool:
        """Whether `max_steps` or `max_epochs` ends the fit here."""
        trainer = self.trainer
        return 0 <= trainer.max_steps <= trainer.global_step or 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch

    def remove_checkpoint(self, filepath: str | Path) -> None:
        """Remove a checkpoint, unless it belongs to the run from whose folder this one was resumed."""
        if str(filepath) not in self._connector.inherited:
            super().remove_checkpoint(filepath)

    @property
    def latest_fit(self) -> Fit | None:
        """The latest call of `fit`, from the moment that it has chosen its checkpoint."""
        return self._connector.fit

    def _take_token_count(self) -> int:
        """Return the tokens in the loss mask that the models have seen since the last call."""
        tokens = sum(head.trained_tokens for head in self.sharded.heads)
        for head in self.sharded.heads:
            head.trained_tokens = 0
        return tokens

    def _token_weight(self) -> float:
        """The factor that turns the step's gradients into a mean over all its tokens in the loss mask.

        It undoes Lightning's mean over accumulation and FSDP's over data ranks, and divides by the tokens.
        """
        if not any(head.saw_labels for head in self.sharded.heads):
            raise ValueError("weight_loss_by_tokens needs the loss from model(..., labels=...).loss. Leave it off.")
        means = self.trainer.accumulate_grad_batches * self.mesh.data.size()
        return means * self._token_unit / max(self._all_tokens, 1)

    # Evaluation

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `predict_step`, and gather any sharded model output in what it returns."""
        predictions = self._run_step(super().predict_step, *args, **kwargs)
        return apply_to_collection(predictions, ShardedOutput, ShardedOutput.gathered, allow_frozen=True)

    def on_validation_start(self) -> None:
        """Compare the data ranks' numbers of batches, and let them run out of step if those differ or are unknown.

        FSDP all-gathers weights with the other data ranks at each batch, which would hang once one of them has
        finished.
        """
        self.rank_sync.before("starting to evaluate")
        if not self.trainer.sanity_checking:
            self.startup.end()
        metrics.move_to_device(self.model, self.mesh)
        self._batches.start_evaluation()
        counts = gather_objects(lightning_compat.evaluation_batches(self.trainer), self.mesh.data)
        if len(counts) > 1 and any(other != counts[0] or math.inf in other for other in counts):
            lightning_compat.around_batches(
                self.trainer, lambda: self._uneven.enter_context(self._out_of_step()), self._uneven.close
            )

    on_test_start = on_predict_start = on_validation_start

    @contextmanager
    def _out_of_step(self) -> Iterator[None]:
        """Keep all weights gathered, and sync only among peers, so that no batch needs another data rank.

        It spans only the batches: the hooks before and after them may swap weights, or save them.
        """
        self.rank_sync.before("starting to evaluate")
        with self.sharded.fsdp_root.holding_everything():
            self.rank_sync.in_step = self.rank_sync.between_steps = False
            try:
                yield
                self.rank_sync.before("the end of evaluation")
            finally:
                self.rank_sync.in_step = True

    @property
    def _loop(self) -> ResumableEpochLoop:
        return self.trainer.fit_loop.epoch_loop  # type: ignore[return-value]

    def _place(self, with_batch: bool = False) -> str:
        """Where the run is, in words, for an error or for ranks to compare."""
        stage = self.trainer.state.stage.value if self.trainer.state.stage else "set-up"
        place = f"{stage} at epoch {self.trainer.current_epoch}, step {self.trainer.global_step}"
        return f"{place}, batch {self._loop.batch_progress.current.ready}" if with_batch else place


def _overrides(owner: object, base: type, hooks: Iterable[str]) -> bool:
    """Whether its class, or an attribute of its own, replaces any of these methods of `base`."""
    return any(getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook) for hook in hooks)
