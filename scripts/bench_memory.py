"""Peak memory of a training step, as it grows with length, and beside `lit-cp estimate`'s prediction.

The model has four layers with Llama-8B's proportions. Each row runs in fresh processes. On CPUs the peak is that of
the resident process; the part `simulated` counts bytes on simulated H100s instead.
The DeepSpeed row, its tiled MLP and loss, needs `pip install deepspeed`.
"""

import argparse
import gc
import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import peak_bytes, print_table, return_freed_memory, seconds, spawn
from transformers import LlamaConfig, LlamaForCausalLM

from lit_cp.estimate.estimator import Estimator, Hardware
from lit_cp.models.parallelize import parallelize
from lit_cp.parallel.mesh import build_mesh
from lit_cp.parallel.options import Options

CPU, TILE = torch.device("cpu"), 256
TILED = Options(activation_checkpointing=True, tile_size=TILE, ulysses_size=1)


def config(scale: int = 1) -> LlamaConfig:
    return LlamaConfig(
        hidden_size=256 * scale, intermediate_size=896 * scale, vocab_size=8192 * scale, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=2, max_position_embeddings=2**20, use_cache=False,
    )  # fmt: skip


def with_lit_cp(options: Options, model: Any, device: torch.device = CPU) -> Callable[[torch.Tensor], torch.Tensor]:
    parallelize(model, build_mesh(options, device, dist.get_world_size(), timedelta(minutes=30)), options)
    return lambda ids: model(input_ids=ids, labels=ids).loss


def with_transformers(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return lambda ids: model(input_ids=ids, labels=ids).loss


def with_deepspeed(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    def tiled_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
        return TiledMLP.apply(type(mlp).forward, mlp, x, -(-x.shape[1] // TILE), list(mlp.parameters()))

    def tile_loss(model: Any, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model.lm_head(x).flatten(0, -2), labels.flatten(), reduction="sum")

    def loss(ids: torch.Tensor) -> torch.Tensor:
        hidden, tiles = model.model(input_ids=ids).last_hidden_state, -(-ids.shape[1] // TILE)
        total = TiledFusedLogitsLoss.apply(
            tile_loss, model, hidden, ids.roll(-1, 1), None, tiles, [model.lm_head.weight], "sum"
        )
        return total / ids.numel()

    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers:
        layer.mlp.forward = partial(tiled_mlp, layer.mlp)
    return loss


def measure(prepare: Any, lengths: list[int], scale: int = 1, device: torch.device = CPU) -> list[tuple[int, float]]:
    """At each length, the fullest rank's peak above a process that holds no model, and the step's time."""

    def build() -> Callable[[int], None]:
        model = LlamaForCausalLM(config(scale)).train()
        loss_of = prepare(model)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

        def step(tokens: int) -> None:
            ids = torch.randint(8192, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
                loss = loss_of(ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)  # as under accumulation, the worst case

        step(1024)
        return step

    build()  # loads the libraries' code and workspaces
    gc.collect()
    empty, step, found = peak_bytes(lambda: None, device), build(), []
    for tokens in lengths:
        times: list[float] = []
        peak = torch.tensor(peak_bytes(lambda: times.append(seconds(partial(step, tokens), device)), device) - empty)  # noqa: B023
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        found.append((int(peak), times[0]))
    return found


def growth(lengths: list[int]) -> None:
    rows = [("transformers, gradient checkpointing", 1, with_transformers)]
    rows += [("DeepSpeed, tiled MLP and loss", 1, with_deepspeed)] * (find_spec("deepspeed") is not None)
    rows += [("lit_cp, defaults", 1, partial(with_lit_cp, Options()))]
    rows += [("lit_cp, checkpointing and tiles", ranks, partial(with_lit_cp, TILED)) for ranks in (1, 2)]
    found = [(name, ranks, spawn(ranks, measure, prepare, lengths)) for name, ranks, prepare in rows]
    print_table(
        ["", "Ranks", "kB a token on each rank", f"Step time at {lengths[1]:,} tokens, relative"],
        (
            (
                name,
                ranks,
                f"{(long[0] - short[0]) / (lengths[1] - lengths[0]) / 1e3:.1f}",
                f"{long[1] / found[0][2][1][1]:.2f}",
            )
            for name, ranks, (short, long) in found
        ),
    )


def linearity(lengths: list[int]) -> None:
    peaks = [peak for peak, _ in spawn(2, measure, partial(with_lit_cp, TILED), lengths)]
    slopes = [f"{(b - a) / (n - m) / 1e3:.1f}" for a, b, m, n in zip(peaks, peaks[1:], lengths, lengths[1:])]
    rows = zip((f"{n:,}" for n in lengths), (f"{peak / 1e6:.0f}" for peak in peaks), ["", *slopes])
    print_table(["Tokens", "Peak MB on each of two ranks", "kB for each further token"], rows)


def predicted(options: Options, ranks: int, tokens: int, scale: int = 1, device_type: str = "cpu") -> float:
    hardware = Hardware(ranks, ranks, 1, 1, 1, 1, 1, 1, device_type)
    options = replace(options, context_parallel_size=ranks // options.tensor_parallel_size)
    return (
        Estimator(config(scale), hardware, "32-true" if device_type == "cpu" else "bf16-mixed")
        .estimate(options, tokens)
        .peak
    )


def estimates(tokens: int) -> None:
    ring, rows = Options(ulysses_size=1), []
    for name, ranks, options in [
        ("one rank", 1, ring),
        ("ring 2", 2, ring),
        ("ring 2, checkpointing and tiles", 2, TILED),
        ("Ulysses 2, keep_attention", 2, Options(ulysses_size=2, activation_checkpointing="keep_attention")),
        ("tensor 2, checkpointing", 2, replace(ring, tensor_parallel_size=2, activation_checkpointing=True)),
        ("ring 2 × Ulysses 2, no tiles", 4, Options(ulysses_size=2, tile_size=None)),
    ]:
        ((measured, _),), estimate = (
            spawn(ranks, measure, partial(with_lit_cp, options), [tokens]),
            predicted(options, ranks, tokens),
        )
        rows.append((name, f"{measured / 1e6:.0f}", f"{estimate / 1e6:.0f}", f"{estimate / measured - 1:+.0%}"))
    print_table([f"{tokens:,} tokens", "Measured MB", "Estimated MB", "Error"], rows)


def simulated(tokens: int) -> None:
    """With 8 SMs, 50,000 tokens are cut into as many tiles as 800,000 are on an H100."""
    scripts = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        job = [scripts / "simulated_memory.py", result, str(tokens)]
        subprocess.run([scripts / "simulate-gpu", "--sms", "8", "2", *job], check=True)
        found = json.loads(result.read_text())
    rows = []
    for name, (measured, estimated) in found.items():
        device = (f"{measured['device'] / 1e6:.0f}", f"{estimated['device'] / 1e6:.0f}")
        pinned = (f"{measured['pinned'] / 1e6:.1f}", f"{estimated['pinned'] / 1e6:.1f}")
        rows.append((name, *device, f"{estimated['device'] / measured['device'] - 1:+.0%}", *pinned))
    print_table([f"{tokens:,} tokens", "Peak MB", "Estimated", "Error", "Pinned MB", "Estimated"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["growth", "linearity", "estimates", "simulated"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=["growth"])
    parser.add_argument("--tokens", type=int, default=4096, help="the shortest length; the others are multiples of it")
    parser.add_argument("--simulated-tokens", type=int, default=50_000, help="the length on simulated cards")
    given = parser.parse_args()
    return_freed_memory()
    if "growth" in given.parts:
        growth([given.tokens, 3 * given.tokens])
    if "linearity" in given.parts:
        linearity([given.tokens * multiple for multiple in (1, 3, 6, 10)])
    if "estimates" in given.parts:
        estimates(2 * given.tokens)
    if "simulated" in given.parts:
        simulated(given.simulated_tokens)
