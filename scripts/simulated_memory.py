"""Peak device bytes and pinned bytes of a step on simulated H100s, beside `lit-cp estimate`'s prediction.

    scripts/simulate-gpu --sms 8 2 scripts/simulated_memory.py RESULT.json TOKENS [CASE ...]

`bench_memory.py --parts simulated` runs that, and prints a table. Each case trains with CUDA's defaults (bf16-mixed,
fusion, the fastest kernels, NCCL): a short step in which the self-checks run, and then long ones with no arithmetic.
"""

import gc
import json
import os
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import simulator
from lit_cp.estimate.estimator import Estimator, Hardware
from lit_cp.models.parallelize import parallelize
from lit_cp.parallel.mesh import build_mesh
from lit_cp.parallel.options import Options

RANKS = 2
MODEL = LlamaConfig(
    hidden_size=256, intermediate_size=896, vocab_size=4096, num_hidden_layers=4, num_attention_heads=8,
    num_key_value_heads=2, max_position_embeddings=2**20, use_cache=False,
)  # fmt: skip

_RING = Options(context_parallel_size=2, ulysses_size=1)
_ULYSSES = replace(_RING, ulysses_size=2)
_TENSOR = replace(_RING, context_parallel_size=1, tensor_parallel_size=2)
# As at the longest lengths, where a tile of an MLP is next to nothing, and attention's backward holds the peak.
_LONGEST = {"activation_offload": True, "gather_bf16": True, "tile_size": 1024}
CASES = {
    "ring": _RING,
    "Ulysses": _ULYSSES,
    "tensor": _TENSOR,
    "ring, keep_attention": replace(_RING, activation_checkpointing="keep_attention"),
    "ring, checkpointing": replace(_RING, activation_checkpointing=True),
    "tensor, checkpointing": replace(_TENSOR, activation_checkpointing=True),
    "ring, offload": replace(_RING, **_LONGEST),
    "Ulysses, offload and cpu_offload": replace(_ULYSSES, **_LONGEST, cpu_offload=True),
}


def _measure(options: Options, tokens: int, device: torch.device) -> dict[str, float]:
    """Of the fullest rank."""
    gc.collect()  # the model of the case before
    torch.accelerator.empty_host_cache()
    with simulator.measure() as before:
        pass
    model = LlamaForCausalLM(MODEL).train()
    options = replace(options, check_model=False)
    parallelize(model, build_mesh(options, device, RANKS, timedelta(minutes=10)), options)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step(length: int) -> None:
        ids = torch.randint(MODEL.vocab_size, (1, length), generator=torch.Generator().manual_seed(0)).to(device)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # as under accumulation, which the estimate assumes

    step(256)
    with simulator.without_values():
        step(tokens)
        with simulator.measure() as found:
            step(tokens)
    mine = (found.peak_device_bytes - before.start_device_bytes, found.held_pinned_bytes - before.held_pinned_bytes)
    fullest = torch.tensor(mine, device=device)
    dist.all_reduce(fullest, dist.ReduceOp.MAX)
    return dict(zip(("device", "pinned"), fullest.tolist()))


def _estimate(options: Options, tokens: int, device: torch.device) -> dict[str, float]:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    hardware = Hardware(RANKS, RANKS, 1, 1, 1, 1, 1, 1, multiprocessors=multiprocessors)
    estimate = Estimator(MODEL, hardware, "bf16-mixed").estimate(options, tokens)
    return {"device": estimate.peak, "pinned": estimate.pinned}


def _main(result: str, tokens: str, *names: str) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    measured = {name: _measure(CASES[name], int(tokens), device) for name in names or CASES}
    if dist.get_rank() == 0:
        both = {name: (found, _estimate(CASES[name], int(tokens), device)) for name, found in measured.items()}
        Path(result).write_text(json.dumps(both))
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
