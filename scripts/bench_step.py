"""A whole training step: what it moves and multiplies, and its speed and memory beside a peer's.

`counts` needs no GPU: it is for one rank of configs/8b-128k.yaml, on tensors without storage.
`speed` takes the contestants in turn, each in fresh processes, for several rounds, and reports medians. On a GPU one
card plays one rank of eight, whose exchanges are copies. On CPUs two real ranks run.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import yaml
from common import print_table
from step_counts import count
from step_worker import LLAMA_8B, TOY, WORKLOADS
from transformers import LlamaConfig

from lit_cp.parallel.options import Options

ROOT = Path(__file__).resolve().parents[1]


def counts(toy: bool) -> None:
    job = yaml.safe_load((ROOT / "configs" / "8b-128k.yaml").read_text())
    options, tokens = Options(**job["trainer"]["strategy"]["init_args"]), 512 if toy else job["data"]["seq_len"]
    plain = replace(options, fuse=False, activation_checkpointing="keep_attention")
    found = [count(LlamaConfig(**TOY if toy else LLAMA_8B), choice, tokens) for choice in (plain, options)]
    print_table(
        ["", "Unfused, keep_attention", "As configured"],
        [
            ("Traffic of a layer, kB a token", *(f"{x.layer_traffic / 1e3:,.0f}" for x in found)),
            ("Traffic of the head and loss, MB a token", *(f"{x.head_traffic / 1e6:.1f}" for x in found)),
            ("The head's products, over those needed", *(f"{x.head_products:.2f}" for x in found)),
            ("The layers' products, over those needed", *(f"{x.layer_products:.2f}" for x in found)),
        ],
    )
    print(found[1].said, end="\n\n")


def run_worker(contestant: str, checkout: Path, workload: str, given: argparse.Namespace) -> dict[str, list[float]]:
    command = [sys.executable, str(ROOT / "scripts" / "step_worker.py"), contestant, workload, given.device]
    command += [str(given.steps), *["--toy"] * given.toy]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    *said, result = printed.splitlines()
    print(*(f"{contestant}: {line}\n" for line in said), sep="", end="", file=sys.stderr)
    return json.loads(result)


def speed(given: argparse.Namespace) -> None:
    contestants = {"peer": ("peer", ROOT), "lit_cp": ("lit_cp", ROOT)}
    if given.device == "cpu" and not given.toy:  # where fusion is not the default
        contestants["lit_cp, fuse=True"] = ("fused", ROOT)
    if given.against:
        contestants[f"lit_cp in {given.against.name}"] = ("lit_cp", given.against.resolve())
    rows = []
    for workload in given.workloads or (["short"] if given.device == "cpu" else ["8b", "8b-packed", "1b"]):
        rounds = [[run_worker(*c, workload, given) for c in contestants.values()] for _ in range(given.rounds)]
        figures = [{key: median(x for run in runs for x in run[key]) for key in runs[0]} for runs in zip(*rounds)]
        rows += [
            (
                workload,
                name,
                f"{x['speed']:,.0f}",
                f"{x['speed'] / figures[0]['speed']:.2f}",
                f"{x['mfu']:.0%}",
                f"{x['peak'] / 1e9:.2f}",
            )
            for name, x in zip(contestants, figures)
        ]
    print_table(["Workload", "Contestant", "Tokens/s", "Over the peer", "MFU", "Peak GB"], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=["counts", "speed"], default=["counts", "speed"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version of lit_cp, as a contestant")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="that are timed in each round")
    parser.add_argument("--toy", action="store_true", help="the same steps at a tiny size")
    given = parser.parse_args(arguments)
    if "counts" in given.parts:
        counts(given.toy)
    if "speed" in given.parts:
        speed(given)


if __name__ == "__main__":
    main()
