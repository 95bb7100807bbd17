"""Tokens a second in whole training steps of the litgpt and Wan recipes, on one CPU rank and on several.

One rank is plain Lightning, without lit_cp. Each rank has one thread. The first step, with its trials, is shown apart.
"""

import argparse
import logging
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path
from statistics import median

import lightning as L
import torch.distributed as dist
from common import print_table, spawn
from lightning.fabric.plugins.environments import LightningEnvironment

import lit_cp

sys.path.append(str(Path(__file__).parents[1]))
FRAME = 256  # tokens


class Spawned(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self) -> int:
        return dist.get_rank()


class Clock(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.times.append(time.perf_counter())

    on_train_start = on_train_batch_end


def step_times(name: str, tokens: int, steps: int) -> list[float]:
    from recipes import diffusers_video, litgpt_pretrain

    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    L.seed_everything(0)
    if name == "litgpt":
        module, loader = litgpt_pretrain.LanguageModel(tokens), litgpt_pretrain.batches(steps, tokens)
    else:
        module, loader = diffusers_video.VideoModel(), diffusers_video.batches(steps, tokens // FRAME)
    ranks, clock = dist.get_world_size(), Clock()
    shared = {"strategy": lit_cp.ContextParallelStrategy(), "plugins": [Spawned()]} if ranks > 1 else {}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator="cpu", devices=ranks, max_epochs=1, callbacks=[clock], **shared, **quiet).fit(module, loader)
    return [after - before for before, after in pairwise(clock.times)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["litgpt", "wan"], default=["litgpt", "wan"])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    given, rows = parser.parse_args(), []
    if given.tokens < 1 or given.tokens % FRAME or given.steps < 1 or given.ranks < 2:
        parser.error(f"--tokens must be a multiple of {FRAME}, --steps at least 1, and --ranks at least 2")
    for model in given.models:
        runs = [spawn(ranks, step_times, model, given.tokens, given.steps + 1) for ranks in (1, given.ranks)]
        one, many = (given.tokens / median(times[1:]) for times in runs)
        rows.append(
            (model, f"{one:,.0f}", f"{many:,.0f}", f"{many / one:.2f}", f"{runs[1][0] - median(runs[1][1:]):.1f}")
        )
    print_table(["Model", "Tokens/s, 1 rank", f"{given.ranks} ranks", "Speed-up", "First step's extra seconds"], rows)
