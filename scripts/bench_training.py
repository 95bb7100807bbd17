"""Tokens a second in whole training steps of `lit-cp fit`, on one rank and on several, at one thread a rank.

Arguments that are not listed go to `lit-cp fit`. With --fp8 it compares the loss curves of the exact and FP8 wires.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from common import print_table


def column(name: str, arguments: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["--trainer.enable_progress_bar=false", "--trainer.enable_checkpointing=false", "--data.val_fraction=0"]
        command = [sys.executable, "-m", "lit_cp", "fit", f"--trainer.default_root_dir={folder}", *quiet, *arguments]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL)
        with Path(folder, "metrics.csv").open() as stream:
            return [float(row[name]) for row in csv.DictReader(stream)]


def compare_speed(options: argparse.Namespace, rest: list[str]) -> None:
    job = [f"--data.seq_len={options.tokens}", f"--trainer.max_steps={options.steps + 1}", *rest]
    rounds = [
        [column("tokens_per_second", [*job, f"--trainer.devices={ranks}"])[1:] for ranks in (1, options.ranks)]
        for _ in range(options.rounds)
    ]
    # Each step's median over the rounds; steps differ in cost, so their times are summed.
    one, many = (options.steps / sum(1 / median(step) for step in zip(*runs)) for runs in zip(*rounds))
    print_table(
        ["Ranks", "Tokens/s", "Speed-up"],
        [(1, f"{one:,.0f}", "1.00"), (options.ranks, f"{many:,.0f}", f"{many / one:.2f}")],
    )


def compare_fp8(options: argparse.Namespace, rest: list[str]) -> None:
    def losses(*strategy: str) -> list[float]:
        return column(
            "train_loss", [f"--trainer.devices={options.ranks}", *(f"--trainer.strategy.{s}" for s in strategy), *rest]
        )

    exact, rows = losses(), []
    for name, ulysses in (("ring", 1), ("Ulysses", options.ranks)):
        found = losses("fp8=true", f"ulysses_size={ulysses}")
        gaps = [abs(a - b) for a, b in zip(found, exact)]
        rows.append(
            (name, f"{mean(gaps):.4f}", f"{max(gaps):.4f}", f"{mean(found[-10:]):.4f}", f"{mean(exact[-10:]):.4f}")
        )
    print_table(["FP8 wire", "Mean gap in loss", "Largest gap", "Last 10 steps", "Exact, last 10 steps"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fp8", action="store_true")
    known, others = parser.parse_known_args()
    (compare_fp8 if known.fp8 else compare_speed)(known, others)
