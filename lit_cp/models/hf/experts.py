"""Apply expert parallelism to a Hugging Face model's stacked experts, with their LoRA adapters."""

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
    """Wrap each module of stacked experts so that it sends tokens to the ranks that hold their experts.

    `rows_to_share` gives the tensor ranks, if they all hold the same tokens at the time of the call.
    """
    found = []
    for block in spec.blocks:
        for module in block.routed:
            adapters = adapters_of(module, block.module)
            for adapter in adapters:  # peft would add the update of all experts to the weights of this rank's few
                wrap_forward(adapter, partial(_skip_adapter, adapter))
            found.append(Dispatch(module, group, partial(_with_adapters, adapters), rows_to_share))
            wrap_forward(module, found[-1])
    return found


def adapters_of(experts: nn.Module, layer: nn.Module) -> list[Any]:
    """Find peft's wrappers, in `layer`, that adapt a parameter of `experts`."""
    parts: Any = layer.modules()
    return [part for part in parts if adapts_a_parameter(part) and part.get_base_layer() is experts]


def _skip_adapter(adapter: Any, forward: object, /, *args: Any, **kwargs: Any) -> Tensor:
    return adapter.base_layer(*args, **kwargs)


def _with_adapters(adapters: list[Any], name: str, weight: Tensor, held: slice) -> Tensor:
    """Add the adapters' updates to `weight`, which is the parameter `name` of the experts `held`."""
    for adapter in adapters:
        weight = with_lora_of(adapter, name, weight, held)
    return weight
