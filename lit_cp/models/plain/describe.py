"""Build the model spec of the user's own modules: their blocks, and the regions of their `tp_plan`s.

The spec's blocks become FSDP units, and are what activation checkpointing recomputes. They are the blocks of the
context-parallel plan, and any other layers in lists. No block of the spec may lie inside another.
"""

from collections.abc import Callable, Container, Iterable

from torch import nn

from lit_cp.models.plain.plan import read_plan
from lit_cp.parallel.model_spec import Block, ModelSpec, Stack
from lit_cp.parallel.modules import is_stack, likeness, outermost
from lit_cp.parallel.tensor_parallel import declared_regions


def describe(module: nn.Module, described: Container[nn.Module] = (), with_regions: bool = True) -> ModelSpec:
    """Describe all of `module` but the models in it that are `described` already. Needs no weights."""
    stacks = describe_stacks(_stacks(module, described), bare_block)
    regions = tuple(declared_regions(module)) if with_regions else ()
    return ModelSpec(module, stacks, regions=regions)


def describe_stacks(
    stacks: Iterable[Iterable[nn.Module]], describe_block: Callable[[nn.Module, nn.Module], Block]
) -> tuple[Stack, ...]:
    """Describe each layer once, even if it is listed twice, as `describe_block(layer, first layer of its kind)`."""
    first_of_kind: dict[object, nn.Module] = {}
    seen: set[nn.Module] = set()
    result = []
    for stack in stacks:
        blocks = []
        for layer in stack:
            if layer not in seen:
                seen.add(layer)
                kind = first_of_kind.setdefault(likeness(layer), layer)
                blocks.append(describe_block(layer, kind))
        if blocks:
            result.append(tuple(blocks))
    return tuple(result)


def bare_block(layer: nn.Module, kind: nn.Module) -> Block:
    """Describe a layer from the shapes of its weights alone."""
    matrices = [parameter for parameter in layer.parameters() if parameter.ndim >= 2]
    width = sum(matrix.shape[-2] for matrix in matrices)
    return Block(layer, kind, width, sum(matrix.numel() for matrix in matrices))


def _stacks(model: nn.Module, described: Container[nn.Module]) -> list[list[nn.Module]]:
    """Return the plan's stacks, and the lists of layers that it does not cover, such as a frozen text model's."""
    plan = read_plan(model)
    lists = []
    for _, found in outermost(model, lambda part: part in described or is_stack(part)):
        if not any(part in described for part in found.modules()):
            lists.append(list(found))
    listed = {layer for layers in lists for layer in layers}

    def can_be_unit(block: nn.Module) -> bool:
        """Outside a list, "whole" lets the user keep a module's weights in the FSDP root, to use them from outside."""
        if block in listed:
            return True
        return block is not model and plan.styles.get(block) != "whole" and not _shares_a_submodule(model, block)

    planned = {block for stack in plan.stacks for block in stack if can_be_unit(block)}
    # A cp_plan may name blocks inside a list's layers. If they are the bulk of a layer, as a stage's blocks are, they
    # replace it. If it names only each layer's attention, the rest of the layer must still be sharded and recomputed.
    blocks = planned | {layer for layer in listed if not _is_mostly(layer, planned)}
    blocks -= {part for block in blocks for part in block.modules() if part is not block}

    stacks = [[block for block in stack if block in blocks] for stack in (*_join_siblings(plan.stacks), *lists)]
    # FSDP's units are made in this order, which follows the module tree whatever a cp_plan lists first.
    position = {part: index for index, part in enumerate(model.modules())}
    return sorted(filter(None, stacks), key=lambda stack: position[stack[0]])


def _join_siblings(stacks: list[list[nn.Module]]) -> list[list[nn.Module]]:
    """Join neighbouring lone blocks of one class, so that automatic checkpointing plans their memory together."""
    joined: list[list[nn.Module]] = []
    previous: list[nn.Module] = []
    for stack in stacks:
        if len(stack) == len(previous) == 1 and type(stack[0]) is type(previous[0]):
            joined[-1].extend(stack)
        else:
            joined.append(list(stack))
        previous = stack
    return joined


def _is_mostly(layer: nn.Module, blocks: Container[nn.Module]) -> bool:
    """Whether more than half of the layer's weights lie in `blocks`."""
    inner = {parameter for part in layer.modules() if part in blocks for parameter in part.parameters()}
    return 2 * sum(x.numel() for x in inner) > sum(x.numel() for x in layer.parameters())


def _shares_a_submodule(model: nn.Module, block: nn.Module) -> bool:
    """Whether a part of the block that has weights can also be reached without going through the block.

    FSDP gathers a unit's weights only while the unit runs, so the part's other user would find shards.
    """
    outside, waiting = {model}, [model]
    while waiting:
        new = set(waiting.pop().children()) - outside - {block}
        outside |= new
        waiting.extend(new)
    return any(part in outside and list(part.parameters()) for part in block.modules())
