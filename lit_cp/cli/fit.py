"""Train a causal language model on long text. With no arguments: a tiny Llama, on Python's reference text."""

import logging
import os
import warnings
from typing import Any

from lightning.pytorch import Trainer

from lit_cp.cli.settings import build
from lit_cp.finetune.data import TextData
from lit_cp.finetune.metrics import plot

# Lightning's advice that does not apply here, and deprecations between the libraries that a user cannot act on.
_NOISE = (
    ".*does not have many workers", ".*exists and is not empty", ".*It is recommended to use `self.log",
    ".*The `srun` command is available", ".*Total length of `list` across ranks is zero", ".*LeafSpec",
    ".*set_vital", ".*Using `DistributedSampler`", ".*LightningCLI's args parameter",
)  # fmt: skip


def main(arguments: list[str]) -> None:
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    cli = build(arguments, __doc__)
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    training, validation = data.splits  # before other ranks are started, so that bad data gives one message
    trainer.print(f"data: {data.corpus.summary}; {len(training):,} to train on and {len(validation):,} to validate")
    _check_length(model.config.get_text_config(), data, trainer)

    trainer.fit(model, datamodule=data, ckpt_path=cli.config.ckpt_path)
    if len(validation) and trainer.limit_val_batches and getattr(model, "validated_at", None) != trainer.global_step:
        trainer.validate(model, datamodule=data, verbose=False)
    if "val_loss" in trainer.callback_metrics:
        trainer.print(f"validation loss: {trainer.callback_metrics['val_loss']:.4f}")
    if trainer.is_global_zero and cli.metrics.path.exists():
        print(f"metrics: {cli.metrics.path} and {plot(cli.metrics)}")
    callback: Any = trainer.checkpoint_callback
    if callback is not None and (saved := callback.last_model_path or callback.best_model_path):
        trainer.print(f"checkpoint: {saved}")


def _check_length(config: Any, data: TextData, trainer: Trainer) -> None:
    positions = getattr(config, "max_position_embeddings", None) or data.seq_len
    if min(data.seq_len, data.corpus.summary.longest) <= positions:
        return
    problem = f"Documents reach more than the model's {positions:,} positions"
    if not getattr(config, "rope_parameters", None):
        raise ValueError(f"{problem}, and it has no rotary embeddings to extend. Set --data.seq_len {positions}.")
    if trainer.is_global_zero:
        warnings.warn(f"{problem}. To extend its context, set model.overrides as in configs/extend.yaml.", stacklevel=1)
