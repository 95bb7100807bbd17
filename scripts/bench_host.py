"""The host's time for one layer's attention, forward and backward, as one rank of eight with Llama-8B's heads.

It runs on a simulated H100 with the arithmetic left out, and on a process group whose other ranks do not exist. So what
remains is Python and torch's dispatch, which must stay ahead of the card. The versions take turns, in fresh processes.

    python scripts/bench_host.py --against CHECKOUT
"""

import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from common import print_table
from peers import Workload, ours
from torch.testing._internal.distributed.fake_pg import FakeStore

import lit_cp
from lit_cp.context import operator
from lit_cp.kernels.choose import Ranking
from lit_cp.kernels.cudnn import CudnnKernel
from lit_cp.kernels.torch_flash import TorchFlashKernel

ROOT = Path(__file__).resolve().parents[1]
RANKS, LAYERS = 8, 12


def workloads() -> list[Workload]:
    rng = random.Random(0)
    documents = {
        "one document of 130,000": (130_000,),
        "four books": (47_000, 23_000, 38_000, 23_072),
        "web pages": tuple(int(rng.lognormvariate(7, 1.3)) + 1 for _ in range(52)),
    }
    return [Workload(name, 32, 8, lengths, head_dim=128) for name, lengths in documents.items()]


def measure() -> dict[str, list[float]]:
    """In the simulator: the seconds of CPU time that each of several layers takes."""
    import simulator

    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=RANKS)
    kernels = Ranking.fixed([CudnnKernel(), TorchFlashKernel()])  # their trial needs values
    found: dict[str, list[float]] = {}
    with simulator.without_values(), mock.patch.object(operator, "kernels_for", lambda *args: kernels):
        for work in workloads():
            for mode, ulysses_size in (("Ulysses 8", RANKS), ("ring 8", 1)):
                layer = ours(work, torch.device("cuda:0"), lit_cp.ContextParallelGroup(ulysses_size=ulysses_size))
                layer()  # the first one plans
                for _ in range(LAYERS):
                    start = time.process_time()
                    layer()
                    found.setdefault(f"{work.name}, {mode}", []).append(time.process_time() - start)
    return found


def in_simulator(checkout: Path) -> dict[str, list[float]]:
    command = [str(ROOT / "scripts" / "simulate-gpu"), "--sms=132", "1", __file__, "--measure"]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version of lit_cp")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure()))
        return
    checkouts = [ROOT, *([given.against] if given.against else [])]
    rounds = [[in_simulator(checkout) for checkout in checkouts] for _ in range(given.rounds)]
    table = []
    for name in rounds[0][0]:
        own, *others = (1e3 * median(taken for run in runs for taken in run[name]) for runs in zip(*rounds))
        table.append((name, f"{own:.1f}", *(f"{other:.1f} ({own / other:.2f})" for other in others)))
    print_table(["Workload", "ms", *(f"ms in {checkout.name} (ratio)" for checkout in checkouts[1:])], table)


if __name__ == "__main__":
    main()
