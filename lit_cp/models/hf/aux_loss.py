"""The load-balancing loss of a mixture of experts, without gathering the router logits.

The loss is a product of two means over all tokens, so the mean of the ranks' own losses would be wrong. Instead the
ranks all-reduce the sums behind those means. A model's forward calls a function of its modeling file for this loss, so
that function is replaced; given ordinary logits, the replacement calls the original.
"""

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
    """This rank's router logits. It stands where a model's forward expects those of the whole batch."""

    by_layer: tuple[Tensor, ...]
    packing: Packing


def takes_local_logits(model: nn.Module) -> bool:
    """Patch the model's load-balancing loss to take `LocalLogits`, and say whether it now does.

    Only the usual formula is patched. For any other the logits are gathered.
    """
    names = vars(sys.modules.get(type(model).forward.__module__, nn))
    if _NAME in names and getattr(names[_NAME], "func", None) is not _dispatch and _is_usual(names[_NAME]):
        names[_NAME] = partial(_dispatch, names[_NAME])
    return getattr(names.get(_NAME), "func", None) is _dispatch


def _dispatch(function: Callable[..., Any], gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
    return (_sharded_loss if isinstance(gate_logits, LocalLogits) else function)(gate_logits, *args, **kwargs)


def _sharded_loss(local: LocalLogits, num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None) -> Tensor:
    packing = local.packing
    return _load_balancing_loss(local.by_layer, top_k, packing.counted(attention_mask), packing.total)


def _load_balancing_loss(
    by_layer: tuple[Tensor, ...], top_k: int, counted: Tensor, total: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the number of experts × the sum, over them, of the fraction of choices × the mean probability.

    `counted` is the mask of the tokens that count, and `total` sums a tensor over the ranks.
    """
    experts = by_layer[0].shape[-1]
    sums = []
    for logits in by_layer:
        probabilities = logits.reshape(-1, experts).softmax(-1)
        # Tokens that do not count choose one expert past the last, which is then cut off.
        chosen = probabilities.topk(top_k).indices.masked_fill(~counted[:, None], experts)
        choices = tally(chosen, experts + 1)[:-1]
        probability = (probabilities * counted[:, None]).sum(0, dtype=torch.float32)
        rows = counted.sum().expand(experts)
        sums.append(torch.stack([choices, probability, rows]))
    choices, probability, rows = total(torch.stack(sums).sum(0))
    return experts * (choices / rows * (probability / rows)).sum()


def _is_usual(function: Callable[..., Any]) -> bool:
    """Say whether a modeling file's function agrees with `_load_balancing_loss` on a made-up input."""
    by_layer = tuple(torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0), device="cpu"))
    mask = torch.arange(6, device="cpu").view(2, 3) != 4
    try:
        theirs = function(by_layer, num_experts=5, top_k=2, attention_mask=mask)
    except Exception:
        return False
    return torch.allclose(theirs, _load_balancing_loss(by_layer, 2, mask.flatten(), lambda x: x))
