"""The part of the Trainer's strategy that holds the run's folder, and saves and loads checkpoints."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from lit_cp.checkpoint import finding, folder, settings, state, writing
from lit_cp.checkpoint.background import Background
from lit_cp.checkpoint.location import Location, PathOrUrl
from lit_cp.checkpoint.manifest import CheckpointError
from lit_cp.distributed.rank_sync import failing_together
from lit_cp.models.parallelize import Parallelized
from lit_cp.strategy import gradients, run_settings
from lit_cp.strategy.resume_connector import ResumingConnector
from lit_cp.strategy.sync_points import RankSync

_SHARE = "Choose a folder or a URL that all nodes share, as default_root_dir or the checkpoints' dirpath."


class TrainerCheckpoints:
    """Lightning's checkpoint hooks, on top of `lit_cp.checkpoint`. It is mixed into `ContextParallelStrategy`."""

    # From the strategy that this is mixed into.
    trainer: Trainer
    sharded: Parallelized
    rank_sync: RankSync
    timeout: timedelta
    model: Any
    mesh: Any
    optimizers: Any
    checkpoint_io: Any
    broadcast: Any
    world_size: Any
    is_global_zero: Any
    _loop: Any
    _connector: ResumingConnector
    _until_done: ExitStack
    _save_distributed_checkpoint: bool

    reserves_for_saves = True  # host memory for background saves, as a fit starts and not at its first save
    _held: tuple[Location, ...] = ()
    _settings: dict[str, Any] | None = None  # of the latest fit
    _background: Background | None = None  # during a fit with AsyncCheckpointIO

    def _prepare_checkpoints(self, trainer: Trainer) -> None:
        """As a fit starts, lock and check the checkpoints' folders, and start any background writer."""
        callbacks = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        for callback in callbacks:
            if callback.dirpath and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                self._claim_folder(callback, callback.dirpath)
        in_background = isinstance(self.checkpoint_io, AsyncCheckpointIO)
        plugin = self.checkpoint_io.checkpoint_io if in_background else self.checkpoint_io
        if type(plugin) is not TorchCheckpointIO:
            rank_zero_warn(
                f"{type(plugin).__name__} is not used: lit_cp writes checkpoints itself, to a path or a URL."
            )
        if in_background and any(callback.save_last == "link" and callback.save_top_k for callback in callbacks):
            rank_zero_warn("Training waits for each checkpoint, so that last.ckpt never links to an unfinished one.")
        elif in_background:
            self._background = Background(self.mesh, self.timeout)
            self._until_done.push(lambda kind, error, traceback: self.end_background(error))
            for callback in callbacks:
                vars(callback)["file_exists"] = partial(self._will_exist, callback.file_exists)
                self._until_done.callback(vars(callback).pop, "file_exists")

    def _reserve_for_saves(self) -> None:
        """Reserve host memory for the weights, and for the moments that the optimizers are likely to keep."""
        if self._background is None or not (self.reserves_for_saves and self._save_distributed_checkpoint):
            return
        like = list(self.model.state_dict().values())
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                trained = [parameter.detach() for parameter in group["params"] if parameter.requires_grad]
                if "betas" in group:  # Adam's two moments
                    like += trained + trained
                elif group.get("momentum"):
                    like += trained
        self._background.reserve([x for x in like if isinstance(x, Tensor)])

    def _will_exist(self, exists: Callable[..., bool], filepath: PathOrUrl, trainer: Trainer) -> bool:
        """Whether a file will exist once the background writer is done, so that ModelCheckpoint can avoid its name."""
        pending = {} if self._background is None else self._background.will_exist
        coming = pending.get(Location.of(self.broadcast(filepath)))
        return exists(filepath, trainer) if coming is None else coming

    def wait_for_checkpoints(self) -> None:
        """Block until all checkpoints that are being saved in the background are on disk.

        Call it on every rank before you read a checkpoint during `fit`. It raises the error of a save that has failed,
        and returns at once if saves do not run in the background.
        """
        if self._background is not None:
            self._background.wait()

    def end_background(self, error: BaseException | None = None) -> None:
        """Finish the background saves, and make later saves block.

        One that was begun before an `error` is finished too, since it holds good weights, unless the error is Ctrl-C.
        """
        background, self._background = self._background, None
        if background is None:
            return
        try:
            background.close(at_once=isinstance(error, KeyboardInterrupt))
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"lit_cp: a checkpoint that was being saved failed too: {failure}")

    def hold(self, path: PathOrUrl, names: str | None = None) -> None:
        """Keep other jobs out of a folder, or off some `names` in it, until this `fit` ends. All ranks call it."""
        lock = self.broadcast(folder.lock_file(Location.of(path), names))
        if lock not in self._held:
            self._until_done.enter_context(folder.locked(lock, self.mesh.world))
            self._until_done.callback(setattr, self, "_held", self._held)
            self._held += (lock,)

    def _claim_folder(self, callback: ModelCheckpoint, path: PathOrUrl) -> None:
        """Lock a callback's folder, and check that every rank sees it.

        Jobs that give their checkpoints names of their own, as a sweep does, may share a folder.
        """
        self.hold(path, None if callback.save_last else callback.filename)
        if self.world_size > 1 and (fault := folder.why_not_shared(Location.of(path), self.mesh.world)):
            if self._save_distributed_checkpoint and (callback.save_last or callback.save_top_k):
                raise OSError(f"{fault}, so no checkpoint could be saved. {_SHARE}")
            rank_zero_warn(f"{fault}, so this job could not resume from there. {_SHARE}")

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the weights for a checkpoint: shards, or for one file whole tensors on rank 0. All ranks call it."""
        self.rank_sync.before_use("save_checkpoint()")
        self.sharded.fsdp_root.reshard()
        if self._save_distributed_checkpoint:
            return {settings.uncompiled_name(name): x for name, x in self.model.state_dict().items()}
        return super().lightning_module_state_dict()  # type: ignore[misc]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return an optimizer's state for a checkpoint, sharded or whole as the weights are."""
        return state.optimizer_state(self.model, optimizer, self._save_distributed_checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathOrUrl, storage_options: Any = None) -> None:
        """Write Lightning's checkpoint at rank 0's path, unless a trained weight is not finite. All ranks call it."""
        if storage_options is not None:
            raise ValueError("Checkpoints take no storage_options. Give a URL's options in fsspec's own configuration.")
        sharded = self._save_distributed_checkpoint
        weights = {"state_dict": {settings.uncompiled_name(k): x for k, x in checkpoint.pop("state_dict").items()}}
        states = checkpoint.pop("optimizer_states", []) if sharded else []
        optimizers = {f"optimizer_{index}": each for index, each in enumerate(states)}
        path = Location.of(self.broadcast(filepath))
        gradients.require_finite_weights(self.model, self.optimizers, self.mesh, f"{path} was not written")
        write = None if self._background is None else self._background.write
        state.save(path, self.model, self.mesh, weights, optimizers, checkpoint, sharded, self._settings, write)

    def load_checkpoint(self, checkpoint_path: PathOrUrl, weights_only: bool | None = None) -> dict[str, Any]:
        """Load the weights and, in a fit, the optimizers in place, and return the rest for Lightning to restore.

        Settings that differ from the checkpoint's are named in a warning, or in the error if it does not fit.
        """
        self.wait_for_checkpoints()
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        optimizers = {f"optimizer_{index}": optimizer for index, optimizer in enumerate(self.optimizers) if fitting}
        checkpoint = self._connector.checked or finding.at(Location.of(checkpoint_path), self.mesh.world)
        rest = state.unpickle(checkpoint, self.mesh, weights_only)
        changes = "; ".join(self._changes_since(rest)) if fitting else ""
        self.sharded.fsdp_root.after_update()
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
        return rest | {"state_dict": self.model.state_dict()}  # for hooks, which expect to find it

    def _changes_since(self, saved: dict[str, Any]) -> list[str]:
        """Describe how this run differs from the one that saved, and tell the loop if its data does."""
        with failing_together(self.mesh.world, "comparing a checkpoint's settings"):
            data = run_settings.changed_data(saved, self.trainer) if self.is_global_zero else []
            changes = run_settings.changed_run(saved, self._settings or {}, self.model) + data
        self._loop.changed_data = self.broadcast(data)
        return changes

    def remove_checkpoint(self, filepath: PathOrUrl) -> None:
        """Remove a checkpoint, after any background saves that were asked for before."""
        if self._background is not None:
            self._background.remove(Location.of(filepath))
        elif self.is_global_zero:
            writing.remove(Location.of(filepath))
