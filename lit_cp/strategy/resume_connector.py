"""Decide which checkpoint a Trainer resumes from.

A job that SLURM or torchrun has restarted takes its own newest checkpoint, whatever `ckpt_path` says: that path is
where its first attempt began. Otherwise "last" is the newest complete checkpoint in the run's folders, and any other
path is used as given. Rank 0's view decides for all.
"""

import os
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_info
from lightning.pytorch.trainer.states import TrainerFn

from lit_cp.checkpoint import finding
from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.manifest import Checkpoint
from lit_cp.checkpoint.writing import job_id
from lit_cp.compat.lightning_compat import CheckpointConnector
from lit_cp.strategy.resume_loop import ResumableEpochLoop


class ResumingConnector(CheckpointConnector):
    """Lightning's checkpoint connector, changed to choose only once the ranks have met and hold the folder."""

    trainer: Any
    _folders: list[Location] | None = None  # None if the path was set through `trainer.ckpt_path`
    checked: Checkpoint | None = None  # the one being loaded, if it has been compared with its checksums

    def _parse_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        """Leave "last" for `resume_start` to resolve, and note where to look."""
        self._folders = self._run_folders()  # before ModelCheckpoint picks a new version's folder
        if str(ckpt_path) == "last":
            return "last"
        return super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        """Choose the checkpoint, and have Lightning load it. Every rank must call it."""
        restarts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        strategy = self.trainer.strategy
        restarted = fitting and self.trainer.global_step == 0 and any(map(int, restarts))
        path, folders, restarted = strategy.broadcast((checkpoint_path, self._folders, restarted))
        self._folders = None
        found = None
        if restarted and folders:
            found = finding.newest(folders, strategy.mesh.world, resumable=True, job=job_id())
        if found is None and path == "last" and folders:
            found = finding.newest(folders, strategy.mesh.world, resumable=fitting)
            path = None
            if found is None:
                rank_zero_info("There is no checkpoint under the run's folder yet, so this run starts fresh.")
        self.checked = found
        try:
            super().resume_start(path if found is None else str(found.path), weights_only)
        finally:
            self.checked = None

    def restore_loops(self) -> None:
        """Restore Lightning's counters and then, if the checkpoint has one, the exact position in the data."""
        super().restore_loops()
        state = self._loaded_checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
        loop = self.trainer.fit_loop.epoch_loop
        if self.trainer.state.fn == TrainerFn.FITTING and "positions" in state and isinstance(loop, ResumableEpochLoop):
            loop.restore(state)

    def _run_folders(self) -> list[Location]:
        """Where this Trainer's checkpoints go. The working directory may hold other runs, so it is left out."""
        trainer = self.trainer
        root = Location.of(trainer.default_root_dir)
        named = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
        logs = [Location.of(logger.save_dir or root.url) / (logger.name or "") for logger in trainer.loggers[:1]]
        in_cwd = root.is_local and Path(root.url).resolve() == Path.cwd().resolve()
        return [Location.of(folder) for folder in named if folder] or [*logs, root / "checkpoints" if in_cwd else root]
