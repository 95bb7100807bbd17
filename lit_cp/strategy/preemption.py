"""On a signal: agree between two optimizer steps, write one checkpoint, then requeue or exit."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerFn

from lit_cp.strategy import signals

TERMINATE, REQUEUE = 1, 2  # votes, of which the highest wins: SLURM follows its warning with a SIGTERM


class Launcher(_SubprocessScriptLauncher):
    """The first thing to see the Trainer, even when something else has started the processes."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        trainer.strategy.adapt(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        with signals.listening([signal.SIGTERM, _warning_signal(trainer)]) if fitting else nullcontext():
            if self.cluster_environment.creates_processes_externally:
                return function(*args, **kwargs)
            return super().launch(function, *args, trainer=trainer, **kwargs)


def vote(trainer: Trainer) -> int:
    return REQUEUE if _warning_signal(trainer) in signals.received else TERMINATE if signals.received else 0


def save_and_leave(trainer: Trainer, decision: int) -> NoReturn:
    for logger in trainer.loggers:
        logger.save()
    path = _save(trainer)
    environment = trainer._accelerator_connector.cluster_environment
    requeue = decision == REQUEUE and isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    requeued = False
    if trainer.is_global_zero:
        print(f"Stopped by a signal at step {trainer.global_step}. Checkpoint: {path}", flush=True)
        requeued = requeue and _requeue()
    if trainer.strategy.broadcast(requeued):
        raise SystemExit(0)
    raise SystemExit(128 + (signal.SIGTERM if decision == TERMINATE else _warning_signal(trainer)))


def _save(trainer: Trainer) -> str:
    """As the callback's last.ckpt if it keeps a full one, and beside its checkpoints otherwise."""
    callback = trainer.checkpoint_callback
    if isinstance(callback, ModelCheckpoint) and callback.save_last is True and not callback.save_weights_only:
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
        return callback.last_model_path
    folder = getattr(callback, "dirpath", None) or Path(trainer.default_root_dir, "checkpoints")
    path = Path(folder, "preempted.ckpt")
    trainer.save_checkpoint(path, weights_only=False)
    return str(path)


def _requeue() -> bool:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        rank_zero_warn(f"Could not requeue job {job}: {error}. Submit it again with ckpt_path='last'.")
        return False
    return True


def _warning_signal(trainer: Trainer) -> int:
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None) or signal.SIGUSR1
