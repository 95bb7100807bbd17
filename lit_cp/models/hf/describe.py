"""Describe a transformers model. All that lit_cp infers from a family's names and structure is inferred here."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_cp.models.hf.describe_head import describe_head
from lit_cp.models.hf.ssm_patches import ssm_patches_of
from lit_cp.models.plain import bare_block, describe_stacks
from lit_cp.parallel.model_spec import Block, Mixer, ModelSpec
from lit_cp.parallel.modules import is_stack, outermost
from lit_cp.parallel.tensor_parallel import FUSED, STYLES, Region, Style, regions_of

_OTHER_MIXERS = re.compile(
    r"Mamba|Mixer|ShortConv|Recurrent|Rglru|Rwkv.*(Attention|FeedForward)|LSTM|GRU|Delta|Linear.*Att|Lightning"
)


def describe(model: PreTrainedModel) -> ModelSpec:
    """Needs no weights. The model check proves what this claims."""
    try:
        backbones, config = _backbones(model), model.config.get_text_config()
    except NotImplementedError:  # it does not say where its embeddings are
        return ModelSpec(model, ())
    others = vision_encoders_in(model)
    stacks = [stack for _, stack in outermost(model, is_stack)]
    places = {layer: index for stack in stacks for index, layer in enumerate(stack)}
    decoder = describe_stacks((stack for stack in stacks if stack not in others), partial(_block, config, places))
    tower = describe_stacks((stack for stack in stacks if stack in others), bare_block)
    regions = tuple(_regions(model, {mixer.module: mixer for s in decoder for block in s for mixer in block.mixers}))
    outer = (child for backbone in backbones for child in backbone.children() if not any(child.children()))
    norms = tuple(child for child in outer if _is_norm(child) and _takes_one_tensor(child))
    head = describe_head(model, backbones)
    attentions = [m.module for stack in decoder for block in stack for m in block.mixers if m.kind == "attention"]
    looks_back = not attentions or any(getattr(part, "is_causal", True) for part in attentions)
    causal = looks_back and getattr(config, "is_causal", True)
    return ModelSpec(model, decoder, backbones, tower, head, regions, repeatable=True, norms=norms, causal=bool(causal))


def vision_encoders_in(model: PreTrainedModel) -> set[nn.Module]:
    """With all their parts."""
    return {part for other in model.modules() if _is_vision_encoder(other, model) for part in other.modules()}


def _backbones(model: PreTrainedModel) -> tuple[nn.Module, ...]:
    """The parts of `model`, or the model itself, that turn tokens into hidden states."""
    return tuple(
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
        and (part is not model or model.base_model is model)
        and part.get_output_embeddings() is None
        and model.get_input_embeddings() in part.modules()
    )


def _is_vision_encoder(part: nn.Module, model: PreTrainedModel) -> bool:
    """A model inside the model, with a config of its own, that never sees the tokens' embeddings."""
    if not isinstance(part, PreTrainedModel) or model.get_input_embeddings() in part.modules():
        return False
    return type(part.config) not in (type(model.config), type(model.config.get_text_config()))


def _block(config: PreTrainedConfig, places: dict[nn.Module, int], layer: nn.Module, kind: nn.Module) -> Block:
    children = [part for child in layer.children() for part in (child if type(child) is nn.ModuleList else [child])]
    mixers = tuple(_mixer(part, config, places[layer]) for child in children for part in _mixers_in(child))
    rest = [child for child in children if not any(mixer.module in child.modules() for mixer in mixers)]
    experts = tuple(child for child in rest if _routes(child) or child is getattr(layer, "experts", None))
    token_wise = [child for child in rest if child not in experts and _takes_one_tensor(child)]
    norms = tuple(child for child in token_wise if _is_norm(child))
    mlps = tuple(child for child in token_wise if len(_projections(child)) >= 2)

    block = bare_block(layer, kind)
    routed = [p for name, p in layer.named_parameters() if re.search(r"(^|\.)experts\.", name) and p.ndim >= 2]
    chosen = _setting(config, "num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts") or 1
    share = chosen / (_setting(config, "num_local_experts", "num_experts", "n_routed_experts") or chosen)
    active = block.active_parameters - (1 - share) * sum(p.numel() for p in routed)
    width = block.width + (chosen - 1) * sum(p.shape[-2] for p in routed if p.ndim == 3)
    stacked = tuple(part for holder in experts for part in holder.modules() if _is_stacked(part))
    return Block(layer, kind, width, active, mixers, norms, mlps, experts, stacked, chosen if stacked else 0)


def _is_stacked(module: nn.Module) -> bool:
    """Whether it is behind transformers' interface for experts, and holds nothing but one entry for each of them."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    sizes = {x.shape[:1] if "." not in name and isinstance(x, nn.Parameter) else None for name, x in tensors.items()}
    return hasattr(module, "has_gate") and sizes == {(getattr(module, "num_experts", None),)}


def _mixers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost modules that are handed the mask, or that are known to mix tokens without it."""
    if _mixer_kind(module) != "attention":
        yield module
    elif inner := [part for child in module.children() for part in _mixers_in(child)]:
        yield from inner
    elif "attention_mask" in _parameters(module):
        yield module


def _mixer_kind(module: nn.Module) -> Literal["attention", "convolution", "scan", "unknown"]:
    """If it is a mixer."""
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    if hasattr(module, "A_log") or (convolves and any(hasattr(child, "A_log") for child in module.children())):
        return "scan" if "scan" in ssm_patches_of(module) else "unknown"
    if convolves:
        return "convolution" if "convolution" in ssm_patches_of(module) else "unknown"
    if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names:
        return "attention"
    is_leaf = not any("attention_mask" in _parameters(child) for child in module.children())
    name = type(module).__name__
    return (
        "unknown"
        if is_leaf and _OTHER_MIXERS.search(name) and not re.search("Norm|MLP|Mlp|LSTMFeedForward", name)
        else "attention"
    )


def _mixer(module: nn.Module, config: PreTrainedConfig, index: int) -> Mixer:
    if (kind := _mixer_kind(module)) != "attention":
        return Mixer(module, kind)
    own = getattr(module, "config", config)
    heads = _setting(own, "num_attention_heads")
    kv_heads = _setting(own, "num_key_value_heads") or heads
    head_dim = _setting(module, "qk_head_dim", "head_dim") or _setting(own, "hidden_size") // max(heads, 1)
    layer_types = getattr(config, "layer_types", None) or []
    slides = index >= len(layer_types) or layer_types[index] == "sliding_attention"
    return Mixer(
        module,
        kind,
        heads,
        kv_heads,
        head_dim,
        window=(slides and _setting(config, "sliding_window")) or None,
        value_dim=_setting(module, "v_head_dim"),
        softcap=bool(getattr(module, "attn_logit_softcapping", None)),
        dropout=isinstance(rate := getattr(module, "attention_dropout", None), float) and rate > 0,
    )


def _routes(module: nn.Module) -> bool:
    names = (name for name, _ in module.named_modules())
    return any(re.search("expert|router", name) for name in names) or any(p.ndim > 2 for p in module.parameters())


def _is_norm(module: nn.Module) -> bool:
    has_epsilon = any(hasattr(module, name) for name in ("eps", "variance_epsilon"))
    return (has_epsilon or hasattr(module, "weight")) and all(p.ndim == 1 for p in module.parameters())


def _projections(module: nn.Module) -> list[nn.Module]:
    """One with an adapter counts once."""
    found = outermost(module, lambda part: getattr(getattr(part, "weight", None), "ndim", 0) == 2)
    return [part for _, part in found]


def _takes_one_tensor(module: nn.Module) -> bool:
    needed = [p for p in _parameters(module).values() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return len(needed) == 1


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    """Of its forward, without self."""
    return dict(list(inspect.signature(type(module).forward).parameters.items())[1:])


def _setting(holder: object, *names: str) -> int:
    """The first of these whole numbers that is set, or 0."""
    return next((value for name in names if type(value := getattr(holder, name, None)) is int and value), 0)


def _regions(model: PreTrainedModel, mixers: dict[nn.Module, Mixer]) -> Iterator[Region]:
    """Embeddings, the output head and experts stay whole on each tensor rank: a sharded head would untie weights."""
    plan = {pattern: style for pattern, style in (model.tp_plan or {}).items() if style in STYLES}
    head = model.get_output_embeddings()
    for region in regions_of(model, plan):
        if "*" in region.kind and all(region.child(name) is not head for name in region.styles):
            mixer = mixers.get(region.module)
            heads = (mixer.heads, mixer.kv_heads) if mixer else (0, 0)
            yield replace(region, styles=_without_gather(region), heads=heads, input_is_constant=True)


def _without_gather(region: Region) -> dict[str, Style]:
    """transformers gathers the output of a fused gate and up projection. Sharded by halves, it need not be."""
    is_gathered = region.styles == {"gate_up_proj": "colwise_gather_output", "down_proj": "rowwise_split_input"}
    if is_gathered and "chunk" in inspect.unwrap(type(region.module).forward).__code__.co_names:
        return {"gate_up_proj": FUSED, "down_proj": "rowwise"}
    return region.styles
