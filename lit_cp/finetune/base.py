"""What the built-in modules share: the model, the optimizer and its schedule."""

import math
from collections.abc import Callable
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.pytorch import LightningModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lit_cp.finetune.export import companions
from lit_cp.finetune.meter import StepMeter
from lit_cp.finetune.pretrained import build_model, load_config
from lit_cp.models.hf.private import commit_of
from lit_cp.strategy.trainer import ContextParallelStrategy


class FineTuned(LightningModule):
    """Trains with AdamW: a linear warm-up, a constant rate, then a linear decay.

    Args:
        name: a hub id or a folder. By default a tiny Llama with fresh weights and a byte tokenizer.
        lr: the peak learning rate. By default 2e-5, or 2e-4 with LoRA, or 3e-3 for the tiny Llama.
        weight_decay: applied to matrices, and not to norms or biases.
        warmup_steps: steps over which the rate rises.
        decay_fraction: the share of the later steps over which it falls to a tenth.
        overrides: changes to the model's config, such as rope_parameters for a longer context.
        lora: arguments of peft's LoraConfig, such as {r: 16}. By default every weight is trained.
        trust_remote_code: run code that comes with the model.
        revision: a branch, tag or commit of the hub model.
    """

    model: Any
    trainer: Any
    _model_files: companions.Files | None = None

    def __init__(
        self,
        name: str | None = None,
        lr: float | None = None,
        weight_decay: float = 0.01,
        warmup_steps: int = 10,
        decay_fraction: float = 0.2,
        overrides: dict[str, Any] | None = None,
        lora: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        *,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        if name == "":
            raise ValueError("model.name is empty. Give a hub id or a folder, or leave it out for the tiny Llama.")
        self.name, self.lora, self.trust_remote_code, self.revision = name, lora, trust_remote_code, revision
        self.lr = lr if lr is not None else 3e-3 if name is None else 2e-5 if lora is None else 2e-4
        self.weight_decay, self.warmup_steps, self.decay_fraction = weight_decay, warmup_steps, decay_fraction
        for setting in ("lr", "weight_decay", "warmup_steps", "decay_fraction"):
            _require_not_negative(setting, getattr(self, setting))
        if decay_fraction > 1:
            rank_zero_warn(f"model.decay_fraction={decay_fraction} is above 1, so the rate drops after the warm-up.")
        if lora is not None:
            _require_lora_keys(lora)
        self.overrides = overrides
        self.config = load_config(name, overrides, trust_remote_code, revision=revision)
        self.meter = StepMeter(self)

    @property
    def lit_cp_settings(self) -> dict[str, Any]:
        """Named on resume if they have changed. The strategy compares the model's name, config and adapters itself."""
        names = ("revision", "warmup_steps", "decay_fraction", "dpo_beta")
        return {f"model.{name}": getattr(self, name, None) for name in names}

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        in_shards = isinstance(self.trainer.strategy, ContextParallelStrategy)
        try:
            self.model = build_model(self.name, self.config, self.lora, self.trust_remote_code, in_shards).train()
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            given = [f"model.{name}={value}" for name in ("overrides", "lora") if (value := getattr(self, name))]
            if not given:
                raise
            raise ValueError(f"Cannot build the model with {' and '.join(given)}: {error}") from error
        if self.name is not None and self.trainer.is_global_zero:  # now, so that no save waits for the hub
            self._model_files = companions.of_model(self.name, commit_of(self.config) or self.revision)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """So that an export needs nothing of the base model."""
        checkpoint[companions.KEY] = {"model": self._model_files}

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]
        fused = all(parameter.is_cuda for parameter in trained) or None
        optimizer = torch.optim.AdamW([g for g in groups if g["params"]], self.lr, betas=(0.9, 0.95), fused=fused)
        self.meter.watch(optimizer)
        steps = self.trainer.estimated_stepping_batches
        factor = partial(rate_factor, steps=steps, warmup=self.warmup_steps, decay_fraction=self.decay_fraction)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": Schedule(optimizer, factor), "interval": "step"}}


class Schedule(LambdaLR):
    """Resumes at the checkpoint's step with this run's rate and weight decay, where torch would restore the old."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        super().__init__(optimizer, lambda step: factor(step))  # a lambda is not saved
        self._given = [
            {"lr": group["initial_lr"], "weight_decay": group["weight_decay"]} for group in optimizer.param_groups
        ]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "_given"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning has restored the optimizer by now."""
        super().load_state_dict(state_dict)
        changes: dict[str, str] = {}
        for group, given, factor in zip(self.optimizer.param_groups, self._given, self.lr_lambdas):
            saved = {"lr": group["initial_lr"], "weight_decay": group["weight_decay"]}
            changes |= {
                name: f"was {saved[name]:g} and is now {new:g}" for name, new in given.items() if new != saved[name]
            }
            group.update(given, initial_lr=given["lr"], lr=given["lr"] * factor(self.last_epoch))
        self.base_lrs = [group["initial_lr"] for group in self.optimizer.param_groups]
        self._last_lr = [group["lr"] for group in self.optimizer.param_groups]
        for name, change in changes.items():
            rank_zero_warn(f"model.{name} {change}, from step {self.last_epoch} on.")


def rate_factor(step: int, steps: float, warmup: int, decay_fraction: float) -> float:
    if step < warmup:
        return (step + 1) / warmup
    decay_steps = 0 if steps in (-1, float("inf")) else int((steps - warmup) * decay_fraction)
    return 1.0 if decay_steps <= 0 else min(1.0, 0.1 + 0.9 * max(steps - 1 - step, 0) / decay_steps)


def _require_not_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"model.{name} must be 0 or more, but is {value}.")


def _require_lora_keys(lora: dict[str, Any]) -> None:
    from peft import LoraConfig

    known = [field.name for field in fields(LoraConfig)]
    for key in (key for key in lora if key not in known):
        close = get_close_matches(str(key), known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Give arguments of peft's LoraConfig, such as r."
        raise ValueError(f"model.lora has no setting {key!r}. {advice}")
