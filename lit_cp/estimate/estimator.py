"""Estimate a job's peak memory, traffic and step time from a config, and search for the settings that fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from lit_cp.estimate.tracing import tensor_slice, trace
from lit_cp.plan.degrees import choose_ulysses, divisors, traffic
from lit_cp.plan.heads import STAGES
from lit_cp.transforms.modules import blocks
from lit_cp.transforms.options import Options

# Each rung saves more memory than the one before, and takes more time.
LADDER: tuple[dict[str, Any], ...] = (
    {},
    {"activation_checkpointing": "keep_attention"},
    {"activation_checkpointing": True},
    {"activation_checkpointing": True, "activation_offload": True},
    {"activation_checkpointing": True, "activation_offload": True, "cpu_offload": True},
)
USABLE = 0.9  # of a device's memory; the rest is left for the CUDA context, NCCL and fragmentation
HOST_ADAMW_RATE = 5e8  # parameters that a rank's CPU cores update in a second


@dataclass(frozen=True)
class Hardware:
    """Memory is in bytes, links in bytes a second for each device, and `flops` is the rate that is sustained."""

    devices: int
    devices_per_node: int
    memory: float
    host_memory: float  # of a node
    flops: float
    node_link: float
    network_link: float
    host_link: float
    device_type: str = "cuda"


@dataclass(frozen=True)
class Estimate:
    """For one rank, and one step on one causal document for each data rank, with AdamW on every parameter."""

    options: Options
    seq_len: int
    peak: float
    host: float
    sent: float
    seconds: float
    tokens_per_second: float


class Estimator:
    def __init__(self, config: Any, hardware: Hardware, precision: str) -> None:
        self.config, self.hardware, self.precision = config.get_text_config(), hardware, precision
        self.heads = self.config.num_attention_heads
        self.kv_heads = getattr(self.config, "num_key_value_heads", None) or self.heads
        self._per_node = min(hardware.devices, hardware.devices_per_node)
        self._slice = cache(lambda ranks: tensor_slice(config, ranks))
        self._trace = cache(lambda options, *sizes: trace(self._slice(options.tensor_parallel_size), options, *sizes))

    def estimate(self, options: Options, seq_len: int) -> Estimate:
        """`options` gives the context, tensor and Ulysses sizes as numbers."""
        machine, tensor = self.hardware, options.tensor_parallel_size
        context, ulysses = int(options.context_parallel_size), int(options.ulysses_size)
        model, replicas, tokens = self._slice(tensor), machine.devices // tensor, -(-seq_len // context)
        shards = replicas if options.shard_size == "auto" else options.shard_size
        on_device = replace(options, context_parallel_size="auto", cpu_offload=False)  # so that traces are shared
        activations = self._trace(
            on_device, tokens, min(context // ulysses, 4), ulysses, self.precision, machine.device_type
        )

        per_block = [_parameters(block) for block in blocks(model)]
        total, largest = _parameters(model), max(per_block)
        root = total - sum(per_block)
        stored = 2 if self.precision == "bf16-true" else 4
        gathered = 2 if options.gather_bf16 else stored
        state = 4 * stored * total / shards  # weights, gradients and AdamW's two moments
        # FSDP holds the root, the block in use, the next one, and the last one's gradients. The root's own are reduced
        # last, through a second copy, once the activations are gone.
        working = gathered * (root + 3 * largest) + stored * largest
        peak: float = working + max(activations.peak, (gathered + stored) * root)
        host = activations.offloaded + state * options.cpu_offload
        peak += state * (not options.cpu_offload) + host * (machine.device_type == "cpu")

        width = 4 if self.precision == "32-true" else 2
        head_dim = getattr(self.config, "head_dim", None) or self.config.hidden_size // self.heads
        again = options.recomputes and options.activation_checkpointing != "keep_attention"
        attention = traffic(self.heads // tensor, self.kv_heads // tensor, context, ulysses)
        per_head = tokens * head_dim * width * len(per_block)
        exchanged, fetched = attention.ulysses * per_head * (1 + again / 2), attention.ring * per_head * (1 + again / 3)
        reduced = 4 * 2 * (tensor - 1) / tensor * tokens * self.config.hidden_size * width * len(per_block)
        weights = (2 * gathered + stored) * total * (shards - 1) / shards

        def link(ranks: int) -> float:
            return machine.node_link if ranks <= machine.devices_per_node else machine.network_link

        flops = (6 + 2 * options.recomputes) * self._active(model) * tokens
        flops += (3.5 + again) * 4 * self._pairs(seq_len) / context * self.heads / tensor * head_dim
        hidden = fetched / link(context * tensor) + weights / link(shards * tensor)
        copied = (2 * activations.offloaded + options.cpu_offload * 3 * stored * total / shards) / machine.host_link
        seconds = max(flops / machine.flops, hidden, copied) + exchanged / STAGES / link(ulysses * tensor)
        seconds += reduced / link(tensor) + options.cpu_offload * total / shards / HOST_ADAMW_RATE
        speed = seq_len * (replicas // context) / seconds
        return Estimate(options, seq_len, peak, host, exchanged + fetched + reduced + weights, seconds, speed)

    def load(self, estimate: Estimate) -> float:
        """The fuller of device and host, as a share of what may be used."""
        machine = self.hardware
        return max(estimate.peak / machine.memory, estimate.host * self._per_node / machine.host_memory) / USABLE

    def fitting(self, base: Options, seq_len: int) -> list[Estimate]:
        """For each choice of degrees, the first rung that fits. Fastest first."""

        def with_tensor(tensor: int) -> Iterator[Estimate]:
            for context in reversed(divisors(self.hardware.devices // tensor)):
                rungs = (self.estimate(self._options(base, context, tensor, rung), seq_len) for rung in LADDER)
                if (found := next((estimate for estimate in rungs if self.load(estimate) <= 1), None)) is None:
                    return  # a smaller context size would fit even less
                yield found

        return self._search(with_tensor, lambda estimate: (estimate.tokens_per_second,))

    def longest(self, base: Options) -> list[Estimate]:
        """With every device on one sequence, the longest for each rung. Longest first."""

        def with_tensor(tensor: int) -> Iterator[Estimate]:
            choices = (self._options(base, self.hardware.devices // tensor, tensor, rung) for rung in LADDER)
            return filter(None, map(self._longest, choices))

        return self._search(with_tensor, lambda estimate: (estimate.seq_len, estimate.tokens_per_second))

    def _search(self, with_tensor: Callable[[int], Iterator[Estimate]], merit: Callable[..., Any]) -> list[Estimate]:
        """Tries larger tensor sizes only while they help, since each trace takes about a second."""
        has_plan = "colwise" in (self.config.base_model_tp_plan or {}).values()
        found: list[Estimate] = []
        for tensor in divisors(math.gcd(self._per_node, self.heads, self.kv_heads)) if has_plan else [1]:
            found = sorted([*found, *with_tensor(tensor)], key=merit, reverse=True)
            if found and found[0].options.tensor_parallel_size < tensor:
                break
        return found

    def _longest(self, options: Options) -> Estimate | None:
        """Memory is convex in length, so secants drawn from above close in on the limit."""
        unit = 1024 * int(options.context_parallel_size)
        far, near = (self.estimate(options, unit * units) for units in (512, 256))
        while self.load(near) <= 1 and far.seq_len < 2**31:  # a small model: start further out
            far, near = self.estimate(options, far.seq_len * 4), self.estimate(options, near.seq_len * 4)
        while self.load(near) > 1:
            slope = (self.load(far) - self.load(near)) / (far.seq_len - near.seq_len)
            units = int((near.seq_len - (self.load(near) - 1) / slope) / unit) if slope > 0 else 0
            if units < 1:
                return None
            far, near = near, self.estimate(options, units * unit)
        return near

    def _options(self, base: Options, context: int, tensor: int, rung: dict[str, Any]) -> Options:
        ulysses = choose_ulysses(self.heads // tensor, self.kv_heads // tensor, context, self._per_node // tensor)
        return replace(base, context_parallel_size=context, tensor_parallel_size=tensor, ulysses_size=ulysses, **rung)

    def _active(self, model: Any) -> float:
        """Parameters that a token is multiplied by."""
        experts = getattr(self.config, "num_local_experts", None) or getattr(self.config, "num_experts", None) or 1
        share = (getattr(self.config, "num_experts_per_tok", None) or 1) / experts
        lookup = 0 if self.config.tie_word_embeddings else _parameters(model.get_input_embeddings())
        return sum(p.numel() * (share if ".experts." in name else 1) for name, p in model.named_parameters()) - lookup

    def _pairs(self, seq_len: int) -> float:
        """Query-key pairs of one head, over all layers."""
        window = min(getattr(self.config, "sliding_window", None) or seq_len, seq_len)
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"] * self.config.num_hidden_layers
        return sum(
            w * (seq_len - w / 2) for w in (window if kind == "sliding_attention" else seq_len for kind in kinds)
        )


def _parameters(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
