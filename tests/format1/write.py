"""Wrote the checkpoints and losses in this folder, on two ranks. Run it here, with commit 8f631eb on PYTHONPATH:

torchrun --nproc-per-node=2 write.py
"""

import csv
import json
import os
import shutil
from pathlib import Path
from unittest import mock

from lit_cp.cli.fit import main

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
