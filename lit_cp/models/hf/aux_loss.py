"""The auxiliary loss of a mixture of experts, from two sums over each rank's own router logits."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.models.hf.packing import Packing
from lit_cp.parallel.expert_parallel import tally

_NAME = "load_balancing_loss_func"  # each modeling file has a copy


@dataclass(frozen=True)
class LocalLogits:
    """Stands where a model's forward expects its backbone's router logits."""

    by_layer: tuple[Tensor, ...]
    packing: Packing


def takes_local_logits(model: nn.Module) -> bool:
    """Teaches the model's loss to, if it is the usual one. For any other the logits are gathered."""
    names = vars(sys.modules.get(type(model).forward.__module__, nn))
    if _NAME in names and getattr(names[_NAME], "func", None) is not _either and _is_usual(names[_NAME]):
        names[_NAME] = partial(_either, names[_NAME])
    return getattr(names.get(_NAME), "func", None) is _either


def _either(function: Callable[..., Any], gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
    return (_sharded if isinstance(gate_logits, LocalLogits) else function)(gate_logits, *args, **kwargs)


def _sharded(local: LocalLogits, num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None) -> Tensor:
    packing = local.packing
    return _balance(local.by_layer, top_k, packing.counted(attention_mask), packing.total)


def _balance(by_layer: tuple[Tensor, ...], top_k: int, counted: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The number of experts × the sum, over them, of the share of choices × the mean probability."""
    experts, sums = by_layer[0].shape[-1], []
    for logits in by_layer:
        probabilities = logits.reshape(-1, experts).softmax(-1)
        chosen = probabilities.topk(top_k).indices.masked_fill(~counted[:, None], experts)
        rows = counted.sum().expand(experts)
        sums.append(
            torch.stack(
                [tally(chosen, experts + 1)[:-1], (probabilities * counted[:, None]).sum(0, dtype=torch.float32), rows]
            )
        )
    choices, probability, rows = total(torch.stack(sums).sum(0))
    return experts * (choices / rows * (probability / rows)).sum()


def _is_usual(function: Callable[..., Any]) -> bool:
    by_layer = tuple(torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0), device="cpu"))
    mask = torch.arange(6, device="cpu").view(2, 3) != 4
    try:
        theirs = function(by_layer, num_experts=5, top_k=2, attention_mask=mask)
    except Exception:
        return False
    return torch.allclose(theirs, _balance(by_layer, 2, mask.flatten(), lambda x: x))
