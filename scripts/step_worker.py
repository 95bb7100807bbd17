"""One contestant of `bench_step.py` on one workload. The last line that it prints holds its figures, as JSON."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from bench_planning import long_tailed
from common import peak_bytes, playing_one_rank, seconds, spawn
from lightning.fabric.utilities.throughput import get_available_flops
from peers import Workload as AttentionWork
from peers import whole_attention
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from lit_cp.strategy.base import Options, build_mesh, parallelize  # where every version has them

Loss = Callable[[Tensor, tuple[int, ...]], Tensor]  # of token ids, and the documents' bounds


def llama(width: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 2**20}
    return sizes | {"use_cache": False}


LLAMA_8B, TOY = llama(4096, 14336, 32, 32, 8, 128256), llama(64, 96, 2, 8, 8, 128)


@dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    tokens: int
    documents: int = 1  # with new bounds in each step
    ranks: int = 8  # more than two are played by one


WORKLOADS = {
    "8b": Workload(LLAMA_8B, 131072),
    "8b-packed": Workload(LLAMA_8B, 131072, documents=40),
    "1b": Workload(llama(2048, 8192, 16, 32, 8, 128256) | {"tie_word_embeddings": True}, 32768),
    "short": Workload(llama(256, 768, 4, 4, 2, 49152), 4096, documents=32, ranks=2),
}


def positions_of(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(b - a) for a, b in pairwise(bounds)]).to(device)[None]


def ours(config: LlamaConfig, device: torch.device, **chosen: Any) -> tuple[Any, Loss]:
    """As `lit-cp fit` sets it up. A version that cannot choose its checkpointing gets none."""
    on_gpu = device.type == "cuda"
    if "fuse" in {field.name for field in fields(Options)}:
        chosen["activation_checkpointing"] = "auto"
    options = Options(gather_bf16=on_gpu, **chosen)
    with torch.device("meta" if on_gpu else "cpu"):
        model = LlamaForCausalLM(config).train()
    parallelize(model, build_mesh(options, device, dist.get_world_size(), timedelta(minutes=30)), options)
    return model, lambda ids, bounds: model(input_ids=ids, position_ids=positions_of(bounds, device), labels=ids).loss


def peer(config: LlamaConfig, device: torch.device) -> tuple[Any, Loss]:
    """The usual recipe, assembled here: transformers, FSDP2, Ulysses and checkpointing; on a GPU, bf16 and Liger."""
    ranks, rank, on_gpu, now = dist.get_world_size(), dist.get_rank(), device.type == "cuda", {}

    def exchange(x: Tensor, scatter: int, gather: int) -> Tensor:
        parts = torch.stack(x.chunk(ranks, scatter))
        return torch.cat(all_to_all_single(torch.empty_like(parts), parts).unbind(), gather)

    def ulysses(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **_: Any) -> tuple[Tensor, None]:
        return exchange(now["attend"](*(exchange(x.transpose(1, 2), 2, 1) for x in (q, k, v))), 1, 2), None

    AttentionInterface.register("ulysses", ulysses)
    config._attn_implementation = "ulysses"
    if on_gpu and find_spec("liger_kernel"):
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    elif on_gpu:
        print("liger-kernel is not installed, so the peer runs without it")
    with torch.device("meta"):
        model = LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if on_gpu else MixedPrecisionPolicy()
    mesh = init_device_mesh(device.type, (ranks,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(parameter.ndim == 1, 0.02)

    def loss(ids: Tensor, bounds: tuple[int, ...]) -> Tensor:
        now["attend"] = whole_attention(AttentionWork("", 0, 0, tuple(b - a for a, b in pairwise(bounds))))
        whole = (ids, positions_of(bounds, device), F.pad(ids[:, 1:], (0, 1), value=-100))
        ids, positions, targets = (x.chunk(ranks, 1)[rank] for x in whole)
        return model(input_ids=ids, position_ids=positions, labels=targets, shift_labels=targets).loss

    return model, loss


def needed_flops(model: Any, bounds: tuple[int, ...]) -> float:
    matrices = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    pairs = sum((b - a) * (b - a + 1) / 2 for a, b in pairwise(bounds))
    return 6 * matrices * bounds[-1] + 12 * pairs * model.config.hidden_size * model.config.num_hidden_layers


def peak_flops(device: torch.device) -> float:
    """The card's published rate in bf16, or else the best that a matrix product reaches here."""
    x = torch.ones(1024, 1024, device=device)
    published = get_available_flops(device, torch.bfloat16)
    return published or 2 * 1024**3 / min(seconds(lambda: x @ x, device) for _ in range(10))


def measure(contestant: str, work: Workload, device: torch.device, steps: int) -> dict[str, list[float]]:
    build = {"peer": peer, "lit_cp": ours, "fused": partial(ours, fuse=True)}[contestant]
    model, loss_of = build(LlamaConfig(**work.model), device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=device.type == "cuda" or None)
    found: dict[str, list[float]] = {"speed": [], "mfu": [], "peak": []}
    rate = peak_flops(device)

    def step(seed: int) -> None:
        bounds = long_tailed(5 * seed, work.tokens, work.documents)
        ids = torch.randint(work.model["vocab_size"], (1, work.tokens), generator=torch.Generator().manual_seed(seed))

        def train() -> None:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
                loss = loss_of(ids.to(device), bounds)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        taken = seconds(train, device)
        found["speed"].append(work.tokens / taken)
        found["mfu"].append(needed_flops(model, bounds) / work.ranks / taken / rate)

    for seed in range(2 + steps):
        found["peak"].append(peak_bytes(partial(step, seed), device))
    return {name: values[2:] for name, values in found.items()}  # the first two compile, and make AdamW's state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestant", choices=["peer", "lit_cp", "fused"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("steps", type=int)
    parser.add_argument("--toy", action="store_true")
    given = parser.parse_args()
    work, device = WORKLOADS[given.workload], torch.device("cpu" if given.device == "cpu" else "cuda:0")
    if given.toy:
        work = replace(work, model=TOY, tokens=512)
    if work.ranks <= 2 and device.type == "cpu":
        found = spawn(work.ranks, measure, given.contestant, work, device, given.steps)
    else:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=work.ranks)
        with playing_one_rank():
            found = measure(given.contestant, work, device, given.steps)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
