"""Which modules are the blocks whose tokens are shared out, and what `cp_plan`s say about them."""

import inspect
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn

from lit_cp.compat import torch_compat
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.modules import is_stack

Style = Literal["local", "whole"]  # a module is given this rank's tokens as plain tensors, or all tokens
Axes = Mapping[str, int]  # the token axis of each argument that is split

_ATTENDING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


@dataclass(frozen=True)
class Plan:
    stacks: list[list[nn.Module]]  # tokens stay sharded from one block to the next, and are gathered after the last
    names: dict[nn.Module, str]
    styles: dict[nn.Module, Style]
    axes: dict[nn.Module, Axes]  # of the blocks that a cp_plan names
    hints: dict[nn.Module, Axes]  # from diffusers' plans, which speak of a model and not of its blocks


def read_plan(spec: ModelSpec, described: Container[nn.Module]) -> Plan:
    """For all of the model but the modules that are `described` as parts of other models."""
    names = {part: name for name, part in spec.model.named_modules() if part not in described}
    styles: dict[nn.Module, Style] = {}
    axes: dict[nn.Module, Axes] = {}
    hints: dict[nn.Module, Axes] = {}
    named = []
    for owner in names:
        for parts, entry in _entries(owner, names):
            if isinstance(entry, Mapping):
                axes |= dict.fromkeys(parts, entry)
                named.append(parts)
            else:
                styles |= dict.fromkeys(parts, entry)
        if hinted := _diffusers_axes(owner):
            hints |= dict.fromkeys(owner.modules(), hinted)
    for module in [module for module, style in styles.items() if style == "whole"]:
        styles |= {part: "whole" for part in module.modules() if part not in axes}

    inside_named = {part for block in axes for part in block.modules()}
    found = (
        [block for block in stack if all(part in names and part not in inside_named for part in block.modules())]
        for stack in _stacks(spec.model, names)
    )
    seen: set[nn.Module] = set()
    stacks = []
    for stack in (*named, *found):
        stacks.append([block for block in dict.fromkeys(stack) if block not in seen])
        seen.update(stack)
    return Plan([stack for stack in stacks if stack], names, styles, axes, hints)


def _entries(owner: nn.Module, names: Container[nn.Module]) -> Iterator[tuple[list[nn.Module], Style | Axes]]:
    if "cp_plan" not in vars(owner) and not hasattr(type(owner), "cp_plan"):  # a wrapper may lend its model's
        return
    plan: object = owner.cp_plan or {}
    if not isinstance(plan, Mapping):
        raise ValueError(f"cp_plan is {plan!r}, but must be a dict, such as {{'blocks.*': {{'x': 1}}}}.")
    for pattern, entry in plan.items():
        regex = re.compile(re.escape(str(pattern)).replace(r"\*", r"[^.]+"))
        parts = [part for name, part in owner.named_modules() if regex.fullmatch(name) and part in names]
        if not parts:
            raise ValueError(
                f"cp_plan names {pattern!r}, but {type(owner).__name__} has no such submodule outside Hugging Face's "
                "text models, which need no plan."
            )
        is_axes = isinstance(entry, Mapping) and entry and all(type(axis) is int for axis in entry.values())
        if not is_axes and entry not in ("local", "whole"):
            raise ValueError(
                f"cp_plan gives {pattern!r} the entry {entry!r}. Use 'local', 'whole', or a dict with the token axis "
                "of each argument to split, such as {'x': 1}."
            )
        for part in parts if entry != "whole" else ():
            if type(part).forward is nn.Module.forward:
                raise ValueError(f"cp_plan names {pattern!r}, which has no forward. Name its parts: '{pattern}.*'.")
            taken = inspect.signature(part.forward).parameters
            is_open = any(argument.kind is argument.VAR_KEYWORD for argument in taken.values())
            if is_axes and not is_open and (unknown := [name for name in entry if name not in taken]):
                raise ValueError(f"cp_plan splits {unknown[0]!r} of {pattern!r}, whose arguments are {list(taken)}.")
        yield parts, entry


def _diffusers_axes(model: nn.Module) -> dict[str, int]:
    entries = (entry for entry in torch_compat.diffusers_plan(model).values() if isinstance(entry, Mapping))
    inputs = ((name, given) for entry in entries for name, given in entry.items() if isinstance(name, str))
    return {name: given.split_dim for name, given in inputs if hasattr(given, "split_dim")}


def _stacks(module: nn.Module, names: Container[nn.Module]) -> Iterator[list[nn.Module]]:
    """Lists of layers, and then blocks that stand alone: torch's attending ones, and siblings of one class."""
    children = [child for child in module.children() if child in names]
    if is_stack(module):
        yield children
    elif isinstance(module, nn.ModuleList) and children and all(map(_is_row, children)):
        yield [layer for row in children for layer in row.children() if _has_parts(layer)]
    else:
        alike = defaultdict(list)
        for child in children:
            alike[type(child)].append(child)
        for child in children:
            is_repeated = len(alike[type(child)]) > 1 and _has_parts(child) and not isinstance(child, nn.Sequential)
            is_block = isinstance(child, _ATTENDING) or (is_repeated and not any(map(is_stack, child.modules())))
            yield from [[child]] if is_block else _stacks(child, names)


def _is_row(module: nn.Module) -> bool:
    """Such as `ModuleList([norm, attention, norm, mlp])`, of which a model keeps one for each layer."""
    return isinstance(module, nn.ModuleList | nn.ModuleDict) and any(map(_has_parts, module.children()))


def _has_parts(module: nn.Module) -> bool:
    is_called = type(module).forward is not nn.Module.forward
    return is_called and any(True for child in module.children() for _ in child.parameters())
