"""Describe the user's own modules: their layers, and the regions of their `tp_plan`s."""

from collections.abc import Callable, Container, Iterable

from torch import nn

from lit_cp.parallel.model_spec import Block, ModelSpec, Stack
from lit_cp.parallel.modules import is_stack, likeness, outermost
from lit_cp.parallel.tensor_parallel import declared_regions


def describe(module: nn.Module, described: Container[nn.Module] = (), with_regions: bool = True) -> ModelSpec:
    """All of `module` but the models in it that are `described` already."""
    stacks = (stack for _, stack in outermost(module, lambda part: part in described or is_stack(part)))
    own = [stack for stack in stacks if not any(part in described for part in stack.modules())]
    return ModelSpec(
        module, describe_stacks(own, bare_block), regions=tuple(declared_regions(module) if with_regions else ())
    )


def describe_stacks(
    stacks: Iterable[Iterable[nn.Module]], describe_block: Callable[[nn.Module, nn.Module], Block]
) -> tuple[Stack, ...]:
    """A layer that is listed twice is described once."""
    kinds: dict[object, nn.Module] = {}
    seen: dict[nn.Module, None] = {}
    found = []
    for stack in stacks:
        layers = [layer for layer in dict.fromkeys(stack) if layer not in seen]
        seen |= dict.fromkeys(layers)
        found.append(tuple(describe_block(layer, kinds.setdefault(likeness(layer), layer)) for layer in layers))
    return tuple(filter(None, found))


def bare_block(layer: nn.Module, kind: nn.Module) -> Block:
    """What the shapes of a layer's weights say."""
    matrices = [parameter for parameter in layer.parameters() if parameter.ndim >= 2]
    return Block(layer, kind, sum(x.shape[-2] for x in matrices), sum(x.numel() for x in matrices))
