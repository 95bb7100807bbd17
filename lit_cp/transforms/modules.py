"""Find the parts of an arbitrary module, and wrap their `forward` without renaming any parameter."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """`module.forward(...)` becomes `wrapper(forward, ...)`. Hooks would not do: peft calls `forward` directly."""
    forward = module.forward

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(forward, *args, **kwargs)

    module.forward = wrapped


def outermost(module: nn.Module, wanted: Callable[[nn.Module], bool], name: str = "") -> Iterator[tuple[str, Any]]:
    """The wanted modules, with their names, without looking inside them."""
    if wanted(module):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from outermost(child, wanted, f"{name}.{child_name}".lstrip("."))


def is_hf_model(module: nn.Module) -> bool:
    utils = sys.modules.get("transformers.modeling_utils")
    return utils is not None and isinstance(module, utils.PreTrainedModel)


def hf_models(module: nn.Module) -> dict[str, Any]:
    """The Hugging Face models in `module`, each under its first name."""
    names = {model: name for name, model in reversed(list(outermost(module, is_hf_model)))}
    return {name: model for model, name in reversed(names.items())}


def is_stack(module: nn.Module) -> bool:
    """Whether this is a list of layers: modules that have parts of their own, and are called whole."""
    if not isinstance(module, nn.ModuleList | nn.Sequential) or len(module) == 0:
        return False
    if isinstance(module, nn.Sequential) and len({type(child) for child in module}) > 1:
        return False
    return all(type(child).forward is not nn.Module.forward and any(True for _ in child.children()) for child in module)


def blocks(module: nn.Module) -> list[nn.Module]:
    """The transformer layers: the units of sharding and of activation checkpointing."""
    return list(dict.fromkeys(block for _, stack in outermost(module, is_stack) for block in stack))


def parameter_uses(module: nn.Module) -> Counter[Any]:
    """How many modules own each parameter: more than one where weights are tied."""
    return Counter(parameter for owner in module.modules() for parameter in owner.parameters(recurse=False))
