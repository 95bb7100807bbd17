"""Apply context parallelism to plain blocks: split the tokens at a stack's first block, and gather after its last."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.compat import torch_compat
from lit_cp.context.layout import Layout
from lit_cp.models.plain import advice
from lit_cp.models.plain.calls import mapped, numbering, tensors
from lit_cp.models.plain.dropout import Dropouts
from lit_cp.models.plain.parts import common_place, gathered_call, run_locally
from lit_cp.models.plain.place import Place, RankShare
from lit_cp.models.plain.plan import read_plan
from lit_cp.models.plain.sharded import Deferred, Sharded, all_whole, local, settled, sharded, stand_ins
from lit_cp.models.plain.sharding import Sharding, StackState, saving_hooks
from lit_cp.models.plain.watch import Places
from lit_cp.parallel import rng
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.layers import Setting, run_layers
from lit_cp.parallel.mesh import Mesh
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.modules import wrap_forward

_PASSAGE = "lit_cp_passage"  # the keyword under which it goes through the wrappers of a layer


def shard_plain(
    spec: ModelSpec,
    models: list[ModelSpec],
    mesh: Mesh,
    fsdp_root: FsdpRoot,
    setting: Setting,
    own_stream: Callable[..., Any],
) -> None:
    """All of the module but the described `models`. Nothing is decided until a block is first called."""
    if mesh.degrees.context == 1:
        run_layers(spec, setting)
        _protect_fsdp_hooks(spec)
        return
    plan = read_plan(spec.model)
    stacks = [StackState(blocks) for blocks in plan.stacks]

    def is_by_hand() -> bool:
        """With neither blocks nor a model to shard, only the user's code can be doing it."""
        return mesh.group.has_layouts or any(stack.left_alone for stack in stacks) or not (stacks or models)

    inside = {part for model in models for part in model.backbones[0].modules()}
    dropouts = Dropouts(
        (part for part in spec.model.modules() if part not in inside), is_by_hand, own_stream, fsdp_root
    )
    sharding = Sharding(plan, mesh, setting, own_stream, dropouts)
    for stack in stacks:
        for block in stack.blocks:
            wrap_forward(block, partial(_inside, block, stack, own_stream))
    forwards = {block: block.forward for stack in stacks for block in stack.blocks}
    run_layers(spec, setting)
    for stack in stacks:
        for block in stack.blocks:
            wrap_forward(block, _Outside(block, stack, forwards[block], sharding))
    _protect_fsdp_hooks(spec)
    for owner in _owners(spec.model, forwards):
        wrap_forward(owner, _gathering)
    if not models:
        fsdp_root.after_first_update.append(sharding.warn_if_idle)


@dataclass(eq=False)
class _Passage:
    """Recomputation, offloading and the memory budget see plain tensors. This takes their places past them."""

    layout: Layout  # for the budget, since what attention saves depends on it
    inputs: Places
    numbering: list[int]  # a tensor that is passed twice comes back from the host as two
    outputs: list[Place | None] = field(default_factory=list)


def _inside(
    block: nn.Module,
    stack: StackState,
    own_stream: Callable[..., Any],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (passage := kwargs.pop(_PASSAGE, None)) is not None:
        return _resume(forward, Call(block, args, kwargs), passage)
    if torch.compiler.is_compiling() or not (block.training and True in stack.left_alone):
        return forward(*args, **kwargs)
    with rng.OwnDropout(own_stream):
        return forward(*args, **kwargs)


@torch.compiler.disable(reason="the block's tokens are sharded by lit_cp")
def _resume(forward: Callable[..., Any], call: Call, passage: _Passage) -> Any:
    places, outputs = passage.inputs, []
    call = mapped(call, lambda n, x: sharded(x.as_subclass(Tensor), places[n]) if n in places else x, passage.numbering)
    share = next(iter(places.values())).share

    def stored(x: Tensor) -> Tensor:
        outputs.append(x.place if isinstance(x, Sharded) else None)
        return local(x) if isinstance(x, Sharded) else x

    outer, share.block = share.block, call.module
    try:
        with torch.compiler.set_stance("force_eager"):
            is_local = share.styles.get(call.module) == "local" and (place := common_place(call)) is not None
            out = run_locally(forward, call, place) if is_local and place else call.to(forward)
    finally:
        share.block = outer
    (out,) = mapped(Call(call.module, (out,), {}), lambda _, x: stored(x)).args
    passage.outputs = outputs
    return out


@dataclass(eq=False)
class _Outside:
    """The outermost wrapper of a block's forward."""

    block: nn.Module
    stack: StackState
    own_forward: Callable[..., Any]
    sharding: Sharding

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, is_compiled = Call(self.block, args, kwargs), torch.compiler.is_compiling()
        has_layout = any(isinstance(x, Layout) for x in (*args, *kwargs.values()))
        if has_layout and not is_compiled:
            self.sharding.leave_alone(self.stack, True, False)
        if has_layout or self.block.training in self.stack.left_alone:
            return forward(*args, **kwargs) if is_compiled else gathered_call(call).to(forward)
        ran, result = self._run(forward, call, is_compiled)
        return result if ran else forward(*args, **kwargs)

    @torch.compiler.disable
    def _run(self, forward: Callable[..., Any], call: Call, is_compiled: bool) -> tuple[bool, Any]:
        given = self.sharding.prepare(call, self.stack, self.own_forward)
        if given is call:
            return False, None
        places = {number: x.place for number, x in enumerate(tensors(given)) if isinstance(x, Sharded)}
        if not places:
            return True, given.to(forward)
        share = next(iter(places.values())).share
        assert isinstance(share, RankShare)
        passage = _Passage(share.layout, places, numbering(given))
        plain = mapped(given, lambda n, x: local(x) if n in places else x)
        out = Call(self.block, (forward(*plain.args, **plain.kwargs, **{_PASSAGE: passage}),), {})
        at = passage.outputs
        out = mapped(out, lambda n, x: x if (place := at[n]) is None else sharded(x.as_subclass(Tensor), place))
        is_in_function = torch_compat.in_autograd_function() and not torch.is_inference_mode_enabled()
        if is_compiled or saving_hooks() + is_in_function > 1:  # the second: a checkpoint of either kind, under hooks
            self.stack.gathers_always, message = True, advice.COMPILED if is_compiled else advice.OFFLOADED
            self.sharding.warn(message, message)
        self.stack.is_reentrant |= is_in_function
        if self.stack.gathers_always:
            out = gathered_call(out)
        elif self.stack.is_reentrant:
            out = mapped(out, lambda _, x: x.whole() if isinstance(x, Deferred) else x)
        if self.block is self.stack.blocks[-1]:
            out = Call(self.block, settled(out.args), {})
        return True, mapped(out, lambda _, x: _no_view(x)).args[0]


def _no_view(x: Tensor) -> Tensor:
    """FSDP hooks a block's outputs. On a view the hook is lost as soon as the model writes to it."""
    if isinstance(x, Deferred) or not x.requires_grad:
        return x
    if isinstance(x, Sharded):
        return sharded(local(x).clone(), x.place)
    return x.clone() if torch_compat.is_view(x) else x


def _protect_fsdp_hooks(spec: ModelSpec) -> None:
    """Have blocks return no views when they run unsharded, too."""

    def without_views(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        out = forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return out
        return mapped(Call(block, (out,), {}), lambda _, x: _no_view(x) if type(x) is Tensor else x).args[0]

    for block in spec.blocks:
        wrap_forward(block.module, partial(without_views, block.module))


def _owners(root: nn.Module, blocks: Container[nn.Module]) -> list[nn.Module]:
    """The modules whose own forward calls the blocks."""

    def calls_blocks(module: nn.Module) -> bool:
        return any(
            child in blocks or (type(child).forward is nn.Module.forward and calls_blocks(child))
            for child in module.children()
        )

    return [part for part in root.modules() if type(part).forward is not nn.Module.forward and calls_blocks(part)]


def _gathering(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what leaves a stack before its end, such as each layer's hidden states."""
    out = forward(*args, **kwargs)
    return out if torch.compiler.is_compiling() or stand_ins((args, kwargs)) else all_whole(out)
