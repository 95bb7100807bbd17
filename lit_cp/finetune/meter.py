"""The row of figures that each optimizer step adds to metrics.csv and the progress bar."""

import resource
import sys
import time
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class StepMeter:
    """A training step calls `start` before its forward pass, and `add` after it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._totals: list[Tensor] = []  # for each batch of this step: summed loss, its weight, tokens

    def watch(self, optimizer: Optimizer) -> None:
        optimizer.register_step_post_hook(lambda *_: self._log(optimizer))

    def start(self) -> None:
        if not self._totals:
            self._started = time.perf_counter()

    def add(self, loss: Tensor, weight: Tensor, positions: Tensor) -> None:
        """`loss` is a mean over `weight` things. `positions` holds each token's place in its document."""
        self._totals.append(torch.stack([loss.detach() * weight, weight, weight.new_full((), positions.numel())]))

    def _log(self, optimizer: Optimizer) -> None:
        """Logged here and at once, so that the row is on disk before any checkpoint of this step is."""
        module, trainer = self._module, self._module.trainer
        loss, weight, tokens = trainer.strategy.reduce(torch.stack(self._totals).sum(0), reduce_op="sum").tolist()
        self._totals = []
        metrics = {
            "train_loss": loss / max(weight, 1),
            "tokens_per_second": tokens / (time.perf_counter() - self._started),
            "peak_memory_gb": _peak_memory(module.device) / 1e9,
        }
        module.log_dict(metrics, logger=False, prog_bar=True, on_step=True, on_epoch=False)
        if module.global_step % max(trainer.log_every_n_steps, 1) == 0:
            metrics |= {"lr": optimizer.param_groups[0]["lr"], "epoch": module.current_epoch}
            for logger in module.loggers:
                logger.log_metrics(metrics, module.global_step)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
