"""Wrote the base model, checkpoints and losses in this folder. Run it here, with commit 35f694f on PYTHONPATH:

torchrun --nproc-per-node=2 write.py

The checkpoints are of a LoRA run, two steps into an epoch of shuffled chats.
"""

import csv
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers

from lit_cp.cli.fit import main
from lit_cp.finetune.pretrained import byte_tokenizer

if not Path("base").exists():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, **sizes)).save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    sys.exit("Wrote the base model. Run this again, under torchrun.")

for name, sharded in (("shards", True), ("one-file", False)):
    saving = ["--checkpoint.every_n_train_steps=2", "--checkpoint.save_top_k=-1", "--checkpoint.filename={step}"]
    saving += [f"--trainer.strategy.save_distributed_checkpoint={sharded}", f"--trainer.default_root_dir=runs/{name}"]
    with mock.patch("lightning.pytorch.callbacks.model_checkpoint.os", wraps=os) as patched:
        patched.path.realpath = str  # so that the checkpoints hold relative paths alone
        main(["--config=config.yaml", *saving])
    if os.environ["RANK"] == "0":
        shutil.move(f"runs/{name}/checkpoints/step=2.ckpt", f"{name}.ckpt")
        rows = csv.DictReader(Path(f"runs/{name}/metrics.csv").read_text().splitlines())
        Path("losses.json").write_text(json.dumps([float(row["train_loss"]) for row in rows]) + "\n")
