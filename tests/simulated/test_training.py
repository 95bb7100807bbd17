"""Training with CUDA's defaults (bf16-mixed, fusion, the fastest kernel, NCCL) gives one CPU process's weights.

A test is one launch with several cases, since imports and compilation take most of the time.
"""

import warnings
from dataclasses import dataclass, field
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lit_cp
import simulator
from tests.models.test_hybrids import hybrid, packed
from tests.simulated.cards import FALLBACKS, on_cards
from tests.training import VOCABULARY, Module, module_of, one_process, samples, weights

pytestmark = pytest.mark.slow

TOKENS = 1024  # enough for cuDNN to get work on a card of two SMs
DOCUMENTS = packed([TOKENS], [700, 1, 23, 300], [40, 984])
UNFUSED = {"fuse": False}  # for a run that is not under test, since compiling takes most of the time


@dataclass
class Case:
    strategy: dict
    make: object = Module
    data: list = field(default_factory=lambda: DOCUMENTS)
    sends: tuple = ()  # NCCL operations that show that the strategy took effect
    fuses: bool = True
    pins: int = 0  # bytes at least
    saved_by: dict | None = None  # a strategy that takes the first step, and whose checkpoint is resumed


@dataclass
class Outcome:
    weights: dict
    warnings: list
    graphs: int
    last_step: simulator.Measurement


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        self.norm2, self.mlp = nn.LayerNorm(32), nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 32), nn.Embedding(TOKENS, 32)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(32, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Plain(Module):
    def loss(self, batch):
        ids = batch["input_ids"]
        return F.cross_entropy(self.model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def fit(case, folder):
    def run(strategy, ckpt_path=None, **settings):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        strategy = lit_cp.ContextParallelStrategy(**strategy)
        trainer = L.Trainer(strategy=strategy, precision="bf16-mixed", max_epochs=1, **quiet, **settings)
        trainer.fit(case.make(), DataLoader(case.data), ckpt_path=ckpt_path)
        return trainer

    torch.compiler.reset()  # so that each case compiles its own graphs
    counters, checkpoint = torch._dynamo.utils.counters["stats"], None
    graphs = counters["unique_graphs"]
    with warnings.catch_warnings(record=True, action="always") as caught, simulator.measure_steps() as steps:
        if case.saved_by is not None:
            run(case.saved_by, max_steps=1).save_checkpoint(checkpoint := folder / "first-step.ckpt")
        module = run(case.strategy, checkpoint).lightning_module
    assert len(steps) == len(case.data)
    return Outcome(
        {name: value.cpu() for name, value in weights(module).items()},
        [str(warning.message) for warning in caught],
        counters["unique_graphs"] - graphs,
        steps[-1],
    )


def fit_each(cases, folder):
    return {name: fit(case, folder) for name, case in cases.items()}


def update_errors(found, exact, start):
    """For each weight, the error as a share of how far training moved it."""
    return {name: float((found[name] - exact[name]).norm() / (exact[name] - start[name]).norm()) for name in start}


def assert_like_one_process(name, case, outcomes):
    """No weight is much further from fp32's than the furthest that one process gives in bf16."""
    start, exact = case.make().state_dict(), one_process(case.make, case.data, 1)
    noise = max(update_errors(one_process(case.make, case.data, 1, autocast=True), exact, start).values())
    assert noise < 0.1, name  # so that a gradient that is halved or doubled shows
    for outcome in outcomes:
        errors = update_errors(outcome.weights, exact, start)
        assert not {weight: error for weight, error in errors.items() if not error < 2.5 * noise}, name


def assert_on_fast_paths(name, case, outcomes):
    for outcome in outcomes:
        assert not [text for text in outcome.warnings if any(words in text for words in FALLBACKS)], name
        assert (outcome.graphs > 0) == case.fuses, name
        assert outcome.last_step.peak_pinned_bytes >= case.pins, name
    steps = [outcome.last_step for outcome in outcomes]
    assert all(sum(step.attention_pairs[f"cudnn {way}"] for step in steps) for way in ("forward", "backward")), name
    operations = {event.what for step in steps for event in step.nccl_operations}
    assert all(any(words in operation for operation in operations) for words in case.sends), (name, operations)


def check(size, cases, folder):
    by_rank = on_cards(size, fit_each, cases, folder)
    for name, case in cases.items():
        outcomes = [found[name] for found in by_rank]
        assert_like_one_process(name, case, outcomes)
        assert_on_fast_paths(name, case, outcomes)


def test_ring_ulysses_and_tensor_parallelism(tmp_path):
    cases = {
        "ring": Case({"ulysses_size": 1}, sends=("on ring",)),
        "Ulysses": Case({"ulysses_size": 2}, sends=("on ulysses",)),
        "tensor": Case({"tensor_parallel_size": 2}),
    }
    check(2, cases, tmp_path)


def test_a_ring_of_ulysses_groups(tmp_path):
    check(4, {"2 by 2": Case({"ulysses_size": 2}, sends=("on ring", "on ulysses"))}, tmp_path)


def test_offloading_saving_and_resuming(tmp_path):
    cases = {
        "activation_offload": Case({"activation_offload": True}, pins=2 * (TOKENS // 2) * 32 * 2),  # the layers' inputs
        "cpu_offload, resumed from a ring's checkpoint": Case({"cpu_offload": True}, pins=30_000, saved_by=UNFUSED),
    }
    check(2, cases, tmp_path)


def test_experts_a_hybrid_and_a_plain_model(tmp_path):
    mixtral = module_of("mixtral", num_local_experts=4, num_experts_per_tok=2)
    cases = {
        "experts": Case({"expert_parallel_size": 2}, mixtral, sends=("all_to_all on experts",)),
        "linear attention beside full attention": Case({}, hybrid("qwen3_5")),
        "plain": Case({}, partial(Plain, GPT), samples(3, TOKENS), sends=("on ring",), fuses=False),
    }
    check(2, cases, tmp_path)
