"""What the built-in modules share: the model, the optimizer and its schedule."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lit_cp.finetune.meter import StepMeter
from lit_cp.finetune.pretrained import build_model, load_config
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
        self.name, self.lora, self.trust_remote_code, self.revision = name, lora, trust_remote_code, revision
        self.lr = lr if lr is not None else 3e-3 if name is None else 2e-5 if lora is None else 2e-4
        self.weight_decay, self.warmup_steps, self.decay_fraction = weight_decay, warmup_steps, decay_fraction
        self.config = load_config(name, overrides, trust_remote_code, revision=revision)
        self.meter = StepMeter(self)

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            in_shards = isinstance(self.trainer.strategy, ContextParallelStrategy)
            self.model = build_model(self.name, self.config, self.lora, self.trust_remote_code, in_shards).train()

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
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step))  # a lambda is not saved
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def rate_factor(step: int, steps: float, warmup: int, decay_fraction: float) -> float:
    if step < warmup:
        return (step + 1) / warmup
    decay_steps = 0 if steps in (-1, float("inf")) else int((steps - warmup) * decay_fraction)
    return 1.0 if decay_steps <= 0 else min(1.0, 0.1 + 0.9 * max(steps - 1 - step, 0) / decay_steps)
