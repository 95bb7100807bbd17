"""Deal out a Hugging Face model's experts, with their LoRA adapters."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from lit_cp.compat.transformers_compat import adapts_a_parameter, with_lora_of
from lit_cp.distributed.sequence_collectives import SequenceGroup
from lit_cp.parallel.expert_parallel import Dispatch, ExpertGroup
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.modules import wrap_forward


def dispatch_tokens(
    spec: ModelSpec, group: ExpertGroup, rows_to_share: Callable[[], SequenceGroup | None] = lambda: None
) -> list[Dispatch]:
    found = []
    for block in spec.blocks:
        for module in block.routed:
            adapters = adapters_of(module, block.module)
            for adapter in adapters:  # it would add the change of all experts to the weights of a few
                wrap_forward(adapter, partial(_passing_on, adapter))
            found.append(Dispatch(module, group, partial(_adapted, adapters), rows_to_share))
            wrap_forward(module, found[-1])
    return found


def adapters_of(experts: nn.Module, layer: nn.Module) -> list[Any]:
    parts: Any = layer.modules()
    return [part for part in parts if adapts_a_parameter(part) and part.get_base_layer() is experts]


def _passing_on(adapter: Any, forward: object, /, *args: Any, **kwargs: Any) -> Tensor:
    return adapter.base_layer(*args, **kwargs)


def _adapted(adapters: list[Any], name: str, weight: Tensor, held: slice) -> Tensor:
    for adapter in adapters:
        weight = with_lora_of(adapter, name, weight, held)
    return weight
