"""Estimate a job's peak memory, traffic and step time from a config, and search for the settings that fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

from lit_cp.estimate.empty_rank import tensor_slice
from lit_cp.estimate.tracing import trace
from lit_cp.models.hf.describe import describe
from lit_cp.plan.degrees import divisors
from lit_cp.plan.heads import STAGES
from lit_cp.plan.traffic import Expected, Layer, traffic
from lit_cp.transforms.options import Options
from lit_cp.transforms.room import USABLE, gathered_bytes, head_bytes

# Each rung saves more memory than the one before, and takes more time.
LADDER: tuple[dict[str, Any], ...] = (
    {},
    {"activation_checkpointing": "keep_attention"},
    {"activation_checkpointing": True},
    {"activation_checkpointing": True, "activation_offload": True},
    {"activation_checkpointing": True, "activation_offload": True, "cpu_offload": True},
)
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
    """For one rank, and one step on one causal document for each data rank, with AdamW on what is trained."""

    options: Options
    seq_len: int
    peak: float
    host: float
    sent: float
    seconds: float
    tokens_per_second: float


class _Weights(NamedTuple):
    parameters: int  # of one tensor rank
    trained: int
    shards: int
    stored: int  # bytes a parameter
    gathered: int
    root: int  # bytes that FSDP holds whole, outside the layers
    working: int  # and in all

    @property
    def state(self) -> float:
        """A rank's bytes of weights, gradients and AdamW's two moments."""
        return self.stored * (self.parameters + 3 * self.trained) / self.shards


class Estimator:
    """`adapt` changes a model on the meta device as training would, by adding adapters or freezing weights."""

    def __init__(
        self,
        config: PreTrainedConfig,
        hardware: Hardware,
        precision: str,
        *,
        adapt: Callable[[PreTrainedModel], PreTrainedModel] = lambda model: model,
    ) -> None:
        self.hardware, self.precision = hardware, precision
        self._per_node = min(hardware.devices, hardware.devices_per_node)
        self._slice = cache(lambda ranks: describe(adapt(tensor_slice(config, ranks))))
        self._trace = cache(lambda o, *sizes: trace(self._slice(o.tensor_parallel_size).model, o, *sizes))
        attention = self._slice(1).attention
        if attention is None:
            raise ValueError("The model's attention heads are not known, so it cannot be estimated.")
        self.heads, self.kv_heads, self.head_dim = attention.heads, attention.kv_heads, attention.head_dim
        self.hidden_size = config.get_text_config().hidden_size

    def room(self, options: Options) -> float:
        """What `activation_checkpointing="auto"` would find free for the layers' activations, in bytes."""
        weights, tile = self._weights(options), options.loss_tile(self.hardware.device_type)
        held = weights.state * (not options.cpu_offload) + weights.working
        return USABLE * self.hardware.memory - held - head_bytes(self._slice(options.tensor_parallel_size), tile)

    def _weights(self, options: Options) -> _Weights:
        anatomy, replicas = (
            self._slice(options.tensor_parallel_size),
            self.hardware.devices // options.tensor_parallel_size,
        )
        shards = replicas if options.shard_size == "auto" else options.shard_size
        stored = 2 if self.precision == "bf16-true" else 4
        gathered = 2 if options.gather_bf16 else stored
        root, buffers = gathered_bytes(anatomy.model, [block.module for block in anatomy.blocks], gathered, stored)
        total = sum(parameter.numel() for parameter in anatomy.model.parameters())
        trained = sum(parameter.numel() for parameter in anatomy.model.parameters() if parameter.requires_grad)
        return _Weights(total, trained, shards, stored, gathered, root, root + buffers)

    def estimate(self, options: Options, seq_len: int) -> Estimate:
        """`options` gives the context, tensor and Ulysses sizes as numbers."""
        machine, tensor = self.hardware, options.tensor_parallel_size
        context, ulysses = int(options.context_parallel_size), int(options.ulysses_size)
        anatomy, replicas, tokens = self._slice(tensor), machine.devices // tensor, -(-seq_len // context)
        on_device = replace(options, context_parallel_size="auto", cpu_offload=False)  # so that traces are shared
        activations = self._trace(
            on_device, tokens, min(context // ulysses, 4), ulysses, self.precision, machine.device_type
        )

        total, trained, shards, stored, gathered, root, working = held = self._weights(options)
        # The root's gradients are reduced last, through a second copy, once the activations are gone.
        peak: float = working + max(activations.peak, root * (1 + stored / gathered))
        host = activations.offloaded + held.state * options.cpu_offload
        peak += held.state * (not options.cpu_offload) + host * (machine.device_type == "cpu")

        width = 4 if self.precision == "32-true" else 2
        layers = sum(map(len, anatomy.stacks))
        again = options.recomputes and options.activation_checkpointing != "keep_attention"
        attention = traffic(Layer(self.heads // tensor, self.kv_heads // tensor), context, ulysses)
        per_head = tokens * self.head_dim * width * layers
        exchanged, fetched = attention.ulysses * per_head * (1 + again / 2), attention.ring * per_head * (1 + again / 3)
        reduced = 4 * 2 * (tensor - 1) / tensor * tokens * self.hidden_size * width * layers
        weights = (2 * gathered * total + stored * trained) * (shards - 1) / shards

        def link(ranks: int) -> float:
            return machine.node_link if ranks <= machine.devices_per_node else machine.network_link

        flops = (4 + 2 * trained / total + 2 * options.recomputes) * anatomy.active_parameters * tokens
        flops += (3.5 + again) * anatomy.attention_flops(seq_len) / context
        hidden = fetched / link(context * tensor) + weights / link(shards * tensor)
        moved = options.cpu_offload * stored * (2 * total + trained) / shards
        copied = (2 * activations.offloaded + moved) / machine.host_link
        seconds = max(flops / machine.flops, hidden, copied) + exchanged / STAGES / link(ulysses * tensor)
        seconds += reduced / link(tensor) + options.cpu_offload * trained / shards / HOST_ADAMW_RATE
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
        has_plan = any("colwise" in region.styles.values() for region in self._slice(1).regions)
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
        expected = Expected((Layer(self.heads // tensor, self.kv_heads // tensor),), self._per_node // tensor)
        ulysses = expected.cheapest(context, expected.ulysses_sizes(context))
        return replace(base, context_parallel_size=context, tensor_parallel_size=tensor, ulysses_size=ulysses, **rung)
