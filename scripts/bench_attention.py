"""Time attention, forward and backward, beside torch's ring and, if installed, DeepSpeed's and Axolotl's Ulysses.

Efficiency is the control's median time ÷ the contestant's. In the control each rank does its share of the work and
sends nothing, so it suffers the machine's noise as they do. They take turns, in a new order every round.
On CPUs the bytes are those that crossed the loopback device.

    python scripts/bench_attention.py --links plain slow --chart docs/attention.png
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from common import SLOW_LINK, loopback_bytes, print_table, seconds, spawn
from peers import Workload, deepspeed_ulysses, no_exchange, ours, ringmaster_ulysses, torch_ring

import lit_cp

DOCUMENTS = (3100, 420, 77, 1900, 640, 1, 1200, 854)
CONTESTANTS = ("lit_cp ring", "lit_cp auto", "lit_cp Ulysses", "torch's ring", "DeepSpeed Ulysses", "Axolotl Ulysses")
COLOURS = ("#0b5cad", "#2f8be0", "#9ccdf7", "#555555", "#999999", "#cccccc")
LINKS = {"plain": "plain link", "slow": "200 Mbit/s"}

Results = dict[str, dict[str, dict[str, float]]]  # workload -> contestant -> "efficiency" and "MB"


def workloads(tokens: int) -> list[Workload]:
    packed = [max(length * tokens // sum(DOCUMENTS), 1) for length in DOCUMENTS[1:]]
    return [
        Workload("causal, 8/2 heads", 8, 2, (tokens,)),
        Workload("causal, 9/3 heads", 9, 3, (tokens,)),
        Workload("8/2 heads, 8 documents", 8, 2, (tokens - sum(packed), *packed)),
        Workload("8/2 heads, window 512", 8, 2, (tokens,), window=512),
    ]


def measure(tokens: int, rows: list[int], rounds: int, device_type: str) -> Results:
    device, ranks, results = torch.device(device_type), dist.get_world_size(), {}
    for work in (workloads(tokens)[row - 1] for row in rows):
        heads = work.heads, work.kv_heads
        groups = [lit_cp.ContextParallelGroup(ulysses_size=size, heads=heads) for size in (1, "auto", ranks)]
        built = [
            *(ours(work, device, group) for group in groups),
            torch_ring(work, device),
            deepspeed_ulysses(work, device),
            ringmaster_ulysses(work, device),
        ]
        control, share = no_exchange(work, device)
        passes = {"control": control} | {name: run for name, run in zip(CONTESTANTS, built) if run}
        times, moved = defaultdict(list), defaultdict(list)
        for seed in range(rounds):
            for name, run in random.Random(seed).sample(list(passes.items()), len(passes)):
                dist.barrier()
                before = loopback_bytes()
                dist.barrier()
                times[name].append(seconds(lambda: (run(), dist.barrier()), device))  # noqa: B023
                moved[name].append((loopback_bytes() - before) / 1e6)
        allowed = share * median(times.pop("control"))
        results[work.name] = {
            name: {"efficiency": allowed / median(taken), "MB": median(moved[name])} for name, taken in times.items()
        }
    return results


def on_slow_link(options: argparse.Namespace) -> Results:
    """In a network namespace of its own, so that nothing else on the machine is slowed."""
    with tempfile.NamedTemporaryFile() as results:
        sizes = [f"--{name}={getattr(options, name)}" for name in ("tokens", "rounds", "ranks")]
        command = [
            *SLOW_LINK,
            sys.executable,
            __file__,
            *sizes,
            "--rows",
            *map(str, options.rows),
            f"--json={results.name}",
        ]
        subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, stdout=subprocess.DEVNULL)
        return json.load(results)["plain"]


def draw(by_link: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(by_link), 5.4), layout="constrained")
    for axes, (link, results) in zip(figure.subplots(1, len(by_link), sharey=True, squeeze=False)[0], by_link.items()):
        for slot, (name, colour) in enumerate(zip(CONTESTANTS, COLOURS)):
            found = {
                row + 0.14 * slot: cells[name]["efficiency"]
                for row, cells in enumerate(results.values())
                if name in cells
            }
            axes.bar_label(
                axes.barh(list(found), list(found.values()), 0.13, color=colour, label=name), fmt="%.2f", padding=2
            )
        axes.set_yticks([row + 0.35 for row in range(len(results))], list(results))
        axes.set(title=LINKS[link], xlabel="efficiency (1 is the same work with nothing sent)", xlim=(0, 1.25))
        axes.set_ylim(len(results) - 0.15, -0.2)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--rows", type=int, nargs="+", choices=range(1, 5), default=range(1, 5), help="which workloads")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs a GPU for each rank")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["plain"], help="slow needs Linux and iproute2")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.device == "cuda" and "slow" in options.links:
        parser.error("the slow link is a CPU's loopback device; use --links plain on GPUs")
    backend, arguments = (
        "nccl" if options.device == "cuda" else "gloo",
        (options.tokens, options.rows, options.rounds, options.device),
    )
    by_link = {
        link: on_slow_link(options) if link == "slow" else spawn(options.ranks, measure, *arguments, backend=backend)
        for link in options.links
    }

    def cell(work: str, name: str) -> str:
        found = [results[work][name] for results in by_link.values() if name in results[work]]
        moved = f", {found[0]['MB']:.1f} MB" if found and options.device == "cpu" else ""
        return " / ".join(f"{figures['efficiency']:.2f}" for figures in found) + moved or "-"

    print(f"Efficiency on {' / '.join(LINKS[link] for link in by_link)}\n")
    table = ([work, *(cell(work, name) for name in CONTESTANTS)] for work in by_link[options.links[0]])
    print_table(["Workload", *CONTESTANTS], table)
    if options.json:
        options.json.write_text(json.dumps(by_link))
    if options.chart:
        draw(by_link, options.chart)


if __name__ == "__main__":
    main()
