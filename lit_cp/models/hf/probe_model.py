"""A cheap copy of a model for the check: the same code and widths, with few layers and random fp32 weights.

Random weights need no checkpoint, and leave no layer hidden behind a zero initialisation or bf16's rounding.
"""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lit_cp.compat import torch_compat
from lit_cp.compat.transformers_compat import adapts_a_parameter, set_experts
from lit_cp.models.hf.attention import use_attention
from lit_cp.models.hf.ssm_patches import keep_cpu_tensors_from_kernels
from lit_cp.parallel.modules import is_stack, likeness, outermost
from lit_cp.weights.hf.loading import initialise_meta_buffers

VOCABULARY = 128
SHORT = 5  # limits on distance and position are cut to this, so that a short probe crosses them
_SLOWER = 5  # taken from the logarithm of a scan's rate of decay: a state that is soon forgotten hides its faults


class RandomWeights:
    """Weights that are overlapping views of one buffer, so that memory is that of the largest matrix."""

    def __init__(self, scale: float) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._buffer = torch.randn(1_000_003, generator=self._generator) * scale
        self._offset = 0

    def make(self, shape: tuple[int, ...]) -> Tensor:
        if len(shape) < 2:
            return 0.5 + torch.rand(shape, generator=self._generator)
        strides = [*(16 * 61**dim for dim in range(len(shape) - 2)), shape[-1], 1]  # stacked experts overlap too
        self._offset = (self._offset + 16 * 1009) % 500_000
        needed = self._offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        if needed > len(self._buffer):
            self._buffer = self._buffer[:1_000_003].repeat(needed // 1_000_003 + 2)
        weight = self._buffer.as_strided(shape, strides, self._offset)
        return weight.contiguous() if math.prod(shape) < 500_000 else weight


def stand_in(model: Any) -> Any:
    config = model.config.get_text_config()
    weights = RandomWeights(getattr(config, "hidden_size", 256) ** -0.5)
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    copy = structure(model, keep_hooks=not sharded)
    use_attention(copy, "eager")
    _drop_repeated_layers(copy)
    _drop_parameter_adapters(copy)

    config = copy.config.get_text_config()
    vocabulary = getattr(config, "vocab_size", 0)
    made: dict[Tensor, nn.Parameter] = {}
    for module in copy.modules():
        keep_cpu_tensors_from_kernels(module)
        parameters, buffers = torch_compat.tensor_tables(module)
        for name, real in module.named_parameters(recurse=False, remove_duplicate=False):
            shape = tuple(VOCABULARY if size == vocabulary > 30_000 else size for size in real.shape)
            value = weights.make(shape) - _SLOWER if name == "A_log" else weights.make(shape)
            parameters[name] = made.setdefault(real, nn.Parameter(value))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            buffers[name] = buffer.to(buffer.device if buffer.is_meta else "cpu", dtype, copy=True)
        if hasattr(module, "floor_scale"):  # the index from which Llama 4 sharpens its attention
            module.floor_scale = SHORT
        if vocabulary > 30_000:
            _shrink_vocabulary(module, vocabulary)
    initialise_meta_buffers(copy)
    _shorten_limits(config)
    for settings in (copy.config, config):
        set_experts(settings, "eager")  # the others need contiguous weights
    return copy.eval()


def structure(module: nn.Module, copies: dict[nn.Module, Any] | None = None, keep_hooks: bool = True) -> Any:
    """New modules around the same tensors, without FSDP and torch.compile. `copies` is filled with each one's copy."""
    module, copies = torch_compat.uncompiled(module), {} if copies is None else copies
    if module not in copies:
        kind: Any = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
        copy = copies[module] = object.__new__(kind)
        for name, value in module.__dict__.items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, copy)
            elif isinstance(value, dict | set):
                value = value.copy() if keep_hooks or "hooks" not in name else type(value)()
            copy.__dict__[name] = value
        copy.__dict__.pop(torch_compat.COMPILED_CALL, None)
        for name, child in torch_compat.child_table(module).items():
            torch_compat.child_table(copy)[name] = None if child is None else structure(child, copies, keep_hooks)
    return copies[module]


def _drop_repeated_layers(model: Any) -> None:
    """Keep the shortest prefix of the layers, at least two, that has every kind of them."""
    config = model.config.get_text_config()
    layer_types = config.__dict__.get("layer_types") or []
    if sum(parameter.numel() for parameter in model.parameters()) < 2e7:
        return  # small enough to be checked whole
    for _, stack in outermost(model, is_stack):
        kinds = [(*layer_types[index : index + 1], *likeness(layer)) for index, layer in enumerate(stack)]
        del stack[max(2, *(kinds.index(kind) + 1 for kind in kinds)) :]
        if len(kinds) == len(layer_types):
            config.layer_types = layer_types[: len(stack)]


def _drop_parameter_adapters(model: nn.Module) -> None:
    """They only change a weight, which is random here. They would write out all the experts, through a global cache."""
    for table in [torch_compat.child_table(module) for module in model.modules()]:
        for name in table:
            while adapts_a_parameter(table[name]):
                table[name] = table[name].base_layer


def _shrink_vocabulary(module: Any, vocabulary: int) -> None:
    for holder in (module, module.__dict__.get("config")):
        for name in ("vocab_size", "num_embeddings"):
            if holder is not None and holder.__dict__.get(name) == vocabulary:
                setattr(holder, name, VOCABULARY)
    if isinstance(module, nn.Embedding) and (module.padding_idx or 0) >= len(module.weight):
        module.padding_idx = None


def _shorten_limits(config: Any) -> None:
    for name in ("sliding_window", "attention_chunk_size", "local_attention"):
        if type(config.__dict__.get(name)) is int and getattr(config, name) > SHORT:
            setattr(config, name, SHORT)
    rope = getattr(config, "rope_parameters", None) or {}
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = SHORT


@contextmanager
def quietly() -> Iterator[None]:
    """A probe leaves no warning, and no mark on the random stream."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    finally:
        logger.setLevel(level)
