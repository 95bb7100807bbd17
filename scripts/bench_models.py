"""Training steps of a hybrid, a mixture of experts and a tensor-parallel model, on CPU ranks of one thread.

hybrid:    speed and activation memory on two ranks, beside one.
experts:   bytes and time with expert parallelism, beside FSDP alone. --slow-link runs it at 200 Mbit/s.
tensor:    activation memory and bytes with and without shared tokens, beside one rank.
estimates: the peak memory of a mixture, beside `lit-cp estimate`'s.
"""

import argparse
import gc
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from statistics import median

import bench_memory
import torch
import torch.distributed as dist
from common import SLOW_LINK, loopback_bytes, peak_bytes, print_table, return_freed_memory, seconds, spawn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from lit_cp.estimate.estimator import Estimator, Hardware
from lit_cp.models.parallelize import parallelize
from lit_cp.parallel.mesh import build_mesh
from lit_cp.parallel.options import Options

CPU = torch.device("cpu")
WIDTHS = {"hidden_size": 256, "num_hidden_layers": 4, "vocab_size": 4096, "head_dim": 64, "use_cache": False}
WIDTHS |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 2**20}
# Qwen3.5's proportions: three gated delta layers to one of attention, with values as wide as the model.
HYBRID = AutoConfig.for_model(
    "qwen3_5_text", **WIDTHS, intermediate_size=768, linear_num_key_heads=2, linear_num_value_heads=4,
    linear_key_head_dim=64, linear_value_head_dim=64,
)  # fmt: skip
MIXTURE = AutoConfig.for_model("mixtral", **WIDTHS, intermediate_size=896, num_local_experts=16, num_experts_per_tok=2)
RING = Options(ulysses_size=1, check_model=False)


def trainer(config: PreTrainedConfig, options: Options) -> Callable[[int], None]:
    """Returns a step on so many tokens, after a first one."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).train()
    parallelize(model, build_mesh(options, CPU, dist.get_world_size(), timedelta(minutes=30)), options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, foreach=False)

    def step(tokens: int) -> None:
        ids = torch.randint(config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    step(64)
    return step


def timed(step: Callable[[int], None], tokens: int) -> tuple[float, int]:
    """The step's seconds, and the bytes that all ranks sent."""
    dist.barrier()
    before = loopback_bytes()
    dist.barrier()
    return seconds(lambda: (step(tokens), dist.barrier()), CPU), loopback_bytes() - before


def in_turn(config: PreTrainedConfig, choices: list[Options], tokens: int, rounds: int) -> list[list[float]]:
    """For each choice, the medians of `timed`."""
    steps = [trainer(config, options) for options in choices]
    found = [[timed(step, tokens) for step in steps] for _ in range(rounds)]
    return [[*map(median, zip(*runs))] for runs in zip(*found)]


def peaks(config: PreTrainedConfig, options: Options, lengths: list[int]) -> list[int]:
    """The fullest rank's, above a process that holds no model: between steps, and then at each length."""
    trainer(config, options)  # loads the libraries' code and workspaces
    gc.collect()
    empty, step = peak_bytes(lambda: None, CPU), trainer(config, options)
    found = torch.tensor([peak_bytes(run, CPU) - empty for run in (tuple, *(partial(step, n) for n in lengths))])
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()


def measured_peaks(ranks: int, *arguments: object) -> list[int]:
    before = os.environ.copy()
    return_freed_memory()  # which slows a step, so it is never on while one is timed
    try:
        return spawn(ranks, peaks, *arguments)
    finally:
        os.environ.clear()
        os.environ.update(before)


def hybrid(given: argparse.Namespace) -> None:
    tokens = 16384 // given.shrink
    rounds = [[spawn(n, in_turn, HYBRID, [RING], tokens, 1)[0][0] for n in (1, 2)] for _ in range(given.rounds)]
    times = [*map(median, zip(*rounds))]
    sizes = [peak - idle for idle, peak in (measured_peaks(n, HYBRID, RING, [tokens]) for n in (1, 2))]
    print_table(
        ["Ranks", "Tokens/s", "Speed-up", "Activations on a rank, MB", "Of one rank's"],
        (
            (n, f"{tokens / time:,.0f}", f"{times[0] / time:.2f}", f"{size / 1e6:,.0f}", f"{size / sizes[0]:.2f}")
            for n, time, size in zip((1, 2), times, sizes)
        ),
    )


def experts(given: argparse.Namespace) -> None:
    found = spawn(
        2, in_turn, MIXTURE, [RING, replace(RING, expert_parallel_size=2)], 2048 // given.shrink, given.rounds
    )
    print_table(
        ["", "MB a step", "Of FSDP's", "Seconds a step", "Speed-up"],
        (
            (name, f"{sent / 1e6:,.0f}", f"{sent / found[0][1]:.2f}", f"{time:.2f}", f"{found[0][0] / time:.2f}")
            for name, (time, sent) in zip(("FSDP alone", "expert_parallel_size=2"), found)
        ),
    )


def tensor(given: argparse.Namespace) -> None:
    config, lengths = bench_memory.config(), [4096 // given.shrink, 12288 // given.shrink]
    config.num_hidden_layers = given.layers
    one = replace(RING, activation_checkpointing=True)
    shared = replace(one, tensor_parallel_size=2)
    choices = {"one rank": one, "tensor 2, sequence_parallel=False": replace(shared, sequence_parallel=False)}
    choices["tensor 2"] = shared
    found = [measured_peaks(options.tensor_parallel_size, config, options, lengths) for options in choices.values()]
    growth = [(long - short) / (lengths[1] - lengths[0]) for _, short, long in found]
    sent = [0, *(each[1] for each in spawn(2, in_turn, config, [*choices.values()][1:], lengths[1], 1))]
    print_table(
        ["", "kB a token on each rank", "Of one rank's", f"MB sent for {lengths[1]:,} tokens"],
        (
            (name, f"{x / 1e3:.1f}", f"{x / growth[0]:.2f}", f"{n / 1e6:.0f}")
            for name, x, n in zip(choices, growth, sent)
        ),
    )


def estimates(given: argparse.Namespace) -> None:
    tokens, rows = 8192 // given.shrink, []
    estimator = Estimator(MIXTURE, Hardware(2, 2, 1, 1, 1, 1, 1, 1, "cpu"), "32-true")
    for size in (1, 2):
        for recomputes in (False, True):
            options = replace(
                RING, context_parallel_size=2, expert_parallel_size=size, activation_checkpointing=recomputes
            )
            measured, estimate = (
                measured_peaks(2, MIXTURE, options, [tokens])[1],
                estimator.estimate(options, tokens).peak,
            )
            error = f"{estimate / measured - 1:+.0%}"
            rows.append((size, "yes" if recomputes else "no", f"{measured / 1e6:.0f}", f"{estimate / 1e6:.0f}", error))
    print_table(["Expert size", "Checkpointing", "Measured MB", "Estimated MB", "Error"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (hybrid, experts, tensor, estimates)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=4, help="of the tensor-parallel model")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length")
    parser.add_argument("--slow-link", action="store_true")
    given = parser.parse_args()
    if given.slow_link:
        command = [*SLOW_LINK, sys.executable, *(word for word in sys.argv if word != "--slow-link")]
        sys.exit(subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}).returncode)
    for name in given.parts:
        parts[name](given)
