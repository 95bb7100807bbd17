"""How long a checkpoint holds training: blocking, and in the background with Lightning's AsyncCheckpointIO.

A Llama trains with AdamW and replaces one checkpoint again and again. Each save ends before the next begins, as it does
when they are minutes apart. The hold is the time inside `trainer.save_checkpoint`, on the slowest rank.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import transformers
from common import print_table, spawn
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import DataLoader

import lit_cp


class Saving(L.LightningModule):
    def __init__(self, width: int, layers: int, path: Path) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=8, **sizes))
        self.path, self.times = path, []

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_end(self, *_: Any) -> None:
        self.trainer.strategy.barrier()
        start = time.perf_counter()
        self.trainer.save_checkpoint(self.path)
        held = time.perf_counter() - start
        self.trainer.strategy.wait_for_checkpoints()
        times = torch.tensor([held, time.perf_counter() - start], device=self.device)
        self.times.append(self.trainer.strategy.reduce(times, reduce_op="max").tolist())


def measure(given: argparse.Namespace, folder: Path) -> dict[bool, list[list[float]]]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    module, found = Saving(given.width, given.layers, folder / "last.ckpt"), {}
    for in_background in (False, True):
        L.Trainer(
            strategy=lit_cp.ContextParallelStrategy(check_model=False),
            devices=given.ranks,
            plugins=[AsyncCheckpointIO()] * in_background,
            max_epochs=1,
            barebones=True,
        ).fit(module, DataLoader([torch.arange(16)] * given.saves))
        found[in_background], module.times = module.times, []
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"ranks": 2, "width": 768, "layers": 6, "saves": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", default=".", help="on the file system to measure")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as name:
        folder, backend = Path(name).resolve(), "nccl" if torch.cuda.is_available() else "gloo"
        found = spawn(given.ranks, measure, given, folder, backend=backend)
        size = sum(file.stat().st_size for file in folder.rglob("*.distcp"))
    blocking = statistics.median(held for held, _ in found[False])
    rows = {"Blocking": found[False], "Background, the first": found[True][:1], "Background, later": found[True][1:]}
    medians = {name: [statistics.median(column) for column in zip(*times)] for name, times in rows.items() if times}
    print(f"A checkpoint of {size / 1e9:.2f} GB on {given.ranks} ranks; medians of {given.saves} saves\n")
    print_table(
        ["Save", "Hold, s", "Of a blocking save", "Until it is on disk, s"],
        [[name, f"{held:.3f}", f"{held / blocking:.0%}", f"{done:.2f}"] for name, (held, done) in medians.items()],
    )


if __name__ == "__main__":
    main()
