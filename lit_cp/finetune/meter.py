"""The row of figures that each optimizer step adds to metrics.csv and the progress bar."""

import resource
import sys
import time
from functools import cache
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor
from torch.optim import Optimizer

from lit_cp.kernels.rows import download
from lit_cp.strategy.trainer import ContextParallelStrategy


class StepMeter:
    """A training step calls `start` before its forward pass, and `add` after it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._totals: list[Tensor] = []  # for each batch of this step: summed loss, its weight, tokens, needed FLOPs

    def watch(self, optimizer: Optimizer) -> None:
        optimizer.register_step_post_hook(lambda *_: self._log(optimizer))

    def start(self) -> None:
        if not self._totals:
            self._started = time.perf_counter()

    def add(self, loss: Tensor, weight: Tensor, positions: Tensor) -> None:
        """`loss` is a mean over `weight` things. `positions` holds each token's place in its document."""
        tokens, strategy = weight.new_full((), positions.numel()), self._module.trainer.strategy
        models = strategy.sharded.language_models if isinstance(strategy, ContextParallelStrategy) else []
        flops = models[0].training_flops(positions) if models else 0 * tokens
        self._totals.append(torch.stack([loss.detach() * weight, weight, tokens, flops]))

    def _log(self, optimizer: Optimizer) -> None:
        """Logged here and at once, so that the row is on disk before any checkpoint of this step is."""
        module, trainer = self._module, self._module.trainer
        strategy = trainer.strategy
        on_device = {"totals": strategy.reduce(torch.stack(self._totals).sum(0), reduce_op="sum")}
        if isinstance(strategy, ContextParallelStrategy):
            on_device |= {"norm": strategy.step.norm, "load": strategy.expert_load()}
        read = dict(zip(on_device, download([*on_device.values()])))  # the row's only wait for the device
        loss, weight, tokens, flops = read["totals"].tolist()
        self._totals, seconds = [], time.perf_counter() - self._started
        metrics = {
            "train_loss": loss / max(weight, 1),
            "tokens_per_second": tokens / seconds,
            "peak_memory_gb": _peak_memory(module.device) / 1e9,
        }
        if isinstance(strategy, ContextParallelStrategy):
            rate = trainer.world_size * peak_flops(module.device, "16" in trainer.precision)
            metrics |= {"grad_norm": float(read["norm"]), "mfu": flops / seconds / rate}
            if len(load := read["load"]):
                metrics |= {
                    "expert_load": float(load.max()) * load.shape[1],
                    "idle_experts": float((load == 0).float().mean()),
                }
        # Lightning would put plain numbers on the device, and read them back for the progress bar.
        on_host = {name: torch.tensor(value, dtype=torch.float32, device="cpu") for name, value in metrics.items()}
        module.log_dict(on_host, logger=False, prog_bar=True, on_step=True, on_epoch=False)
        if module.global_step % max(trainer.log_every_n_steps, 1) == 0:
            metrics |= {"lr": optimizer.param_groups[0]["lr"], "epoch": module.current_epoch}
            for logger in module.loggers:
                logger.log_metrics(metrics, module.global_step)


@cache
def peak_flops(device: torch.device, in_16_bits: bool) -> float:
    """A card's published rate. For a CPU or an unknown card, the best that a matrix product reaches on it."""
    dtype = torch.bfloat16 if in_16_bits else torch.float32
    if published := get_available_flops(device, dtype):
        return published
    size = 4096 if device.type == "cuda" else 512
    x, times = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(8):
        start = time.perf_counter()
        with torch.autocast(device.type, enabled=False):
            (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
