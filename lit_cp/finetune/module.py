"""The built-in LightningModule: a Hugging Face causal language model, whole or with LoRA."""

import resource
import sys
import time
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from transformers import AutoModelForCausalLM

from lit_cp.finetune.pretrained import empty_model, load_config
from lit_cp.models.outputs import IGNORED, token_log_probs
from lit_cp.strategy.trainer import ContextParallelStrategy

POSITION_METRIC = "val_loss_before_"  # followed by the end of a range of positions that starts at half of it
_POSITION_ENDS = [2**power for power in range(4, 32)]


class CausalLM(LightningModule):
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
    """

    weight_loss_by_tokens = True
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
    ) -> None:
        super().__init__()
        self.name, self.lora, self.trust_remote_code = name, lora, trust_remote_code
        self.lr = lr if lr is not None else 3e-3 if name is None else 2e-5 if lora is None else 2e-4
        self.weight_decay, self.warmup_steps, self.decay_fraction = weight_decay, warmup_steps, decay_fraction
        self.config = load_config(name, overrides, trust_remote_code)
        self._step_totals: list[Tensor] = []  # for each batch of this step: summed loss, labels, tokens

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        if self.name is None:
            model = AutoModelForCausalLM.from_config(self.config)
        elif isinstance(self.trainer.strategy, ContextParallelStrategy):
            model = empty_model(self.config, self.trust_remote_code)
        else:
            model = AutoModelForCausalLM.from_pretrained(
                self.name, config=self.config, dtype=torch.float32, trust_remote_code=self.trust_remote_code
            )
        if self.lora is not None:
            from peft import LoraConfig, get_peft_model

            defaults = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
            model = get_peft_model(model, LoraConfig(**defaults | self.lora))
        self.model = model.train()

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW([group for group in groups if group["params"]], self.lr, betas=(0.9, 0.95))
        steps = self.trainer.estimated_stepping_batches
        factor = partial(rate_factor, steps=steps, warmup=self.warmup_steps, decay_fraction=self.decay_fraction)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step))  # a lambda is not saved
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        if not self._step_totals:
            self._step_start = time.perf_counter()
        loss = self.model(**batch, use_cache=False).loss
        labels = (batch["labels"][:, 1:] != IGNORED).sum()
        self._step_totals.append(
            torch.stack([loss.detach() * labels, labels, labels.new_tensor(batch["labels"].numel())])
        )
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Logged here and at once, so that the row is on disk before any checkpoint of this step is."""
        loss, labels, tokens = self.trainer.strategy.reduce(
            torch.stack(self._step_totals).sum(0), reduce_op="sum"
        ).tolist()
        self._step_totals = []
        metrics = {
            "train_loss": loss / max(labels, 1),
            "tokens_per_second": tokens / (time.perf_counter() - self._step_start),
            "peak_memory_gb": _peak_memory(self.device) / 1e9,
        }
        self.log_dict(metrics, logger=False, prog_bar=True, on_step=True, on_epoch=False)
        if self.global_step % max(self.trainer.log_every_n_steps, 1) == 0:
            for logger in self.loggers:
                logger.log_metrics(
                    metrics | {"lr": optimizer.param_groups[0]["lr"], "epoch": self.current_epoch}, self.global_step
                )

    def on_validation_epoch_start(self) -> None:
        self._by_position = torch.zeros(2, len(_POSITION_ENDS), dtype=torch.float64, device=self.device)  # loss, labels

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        labels, positions = batch["labels"], batch["position_ids"]
        losses = -token_log_probs(
            self.model(input_ids=batch["input_ids"], position_ids=positions, use_cache=False), labels
        )
        ranges = torch.bucketize(positions[0], positions.new_tensor(_POSITION_ENDS), right=True)
        self._by_position.index_add_(1, ranges, torch.cat([losses.double(), (labels != IGNORED).double()]))

    def on_validation_epoch_end(self) -> None:
        losses, labels = self.trainer.strategy.reduce(self._by_position, reduce_op="sum").tolist()
        self.log("val_loss", sum(losses) / max(sum(labels), 1), prog_bar=True)
        self.log_dict(
            {f"{POSITION_METRIC}{end}": loss / n for end, loss, n in zip(_POSITION_ENDS, losses, labels) if n}
        )
        self.validated_at = self.global_step


def rate_factor(step: int, steps: float, warmup: int, decay_fraction: float) -> float:
    if step < warmup:
        return (step + 1) / warmup
    decay_steps = 0 if steps in (-1, float("inf")) else int((steps - warmup) * decay_fraction)
    return 1.0 if decay_steps <= 0 else min(1.0, 0.1 + 0.9 * max(steps - 1 - step, 0) / decay_steps)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
