"""How each layer runs: in tiles or whole, fused or plain, kept or recomputed.

The three choices depend on each other and on the batch, so one wrapper on each block makes them, at every call. They
are bound into the function that is checkpointed, so recomputation runs just as the forward pass did.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lit_cp.parallel.activation_checkpointing import Recomputation
from lit_cp.parallel.auto_checkpointing import AutoCheckpointing
from lit_cp.parallel.dry_run import Call, Together
from lit_cp.parallel.fusion import Fusion
from lit_cp.parallel.model_spec import Block, ModelSpec
from lit_cp.parallel.modules import Wrappers, wrap_forward, wrapped
from lit_cp.parallel.options import Keep, Options
from lit_cp.parallel.tiled_layers import tiling_wrapper, tiling_wrappers


@dataclass(frozen=True)
class Setting:
    """Where layers run. The defaults are one process that has no limit on its memory, and says nothing."""

    options: Options
    device: torch.device
    together: Together = lambda value: [value]  # all-gathers a value over the ranks that hold the batch
    room: Callable[[], float] = lambda: float("inf")  # gives the bytes that are free for activations
    say: Callable[[str], None] = lambda message: None
    warn: Callable[[str], None] = lambda message: None
    fusion: Fusion | None = None
    tries_loss: bool = True  # whether the fused loss is compared with the plain one at first use
    everyone: Together | None = None  # like `together`, where experts' tokens cross data ranks
    sized_for: str | None = None  # the type of device whose tile sizes are used, if it is not `device`'s

    @property
    def loss_tile(self) -> int | None:
        """The tokens in a tile of logits, or None for no tiles."""
        return self.options.loss_tile(self.sized_for or self.device.type)

    @property
    def mlp_tile(self) -> int | None:
        """The tokens in a tile of a norm or an MLP, or None for no tiles."""
        return self.options.mlp_tile(self.sized_for or self.device.type)


def run_layers(spec: ModelSpec, setting: Setting) -> None:
    """Wrap the forward of every block. From the inside out, it is fused, tiled and checkpointed."""
    if not (setting.options.recomputes or setting.mlp_tile or setting.fusion):
        return
    if (tile := setting.mlp_tile) is not None:
        for norm in spec.norms:
            wrap_forward(norm, tiling_wrapper(norm, tile))
    recomputation = Recomputation(setting.device)
    can_offload = (setting.sized_for or setting.device.type) != "cpu"
    for stack in (*spec.stacks, *spec.vision_stacks):
        auto_checkpointing = None
        if setting.options.keep is None:
            together = setting.together
            if setting.everyone is not None and any(block.routed for block in stack):
                together = setting.everyone  # recomputing the experts repeats their all-to-all, across data ranks
            auto_checkpointing = AutoCheckpointing(stack, setting.room, can_offload, together, setting.say)
        for index, block in enumerate(stack):
            wrap_forward(block.module, _Layer(block, index, setting, auto_checkpointing, recomputation))


@dataclass(frozen=True, eq=False)
class _Layer:
    """The wrapper of one block's forward."""

    block: Block
    index: int
    setting: Setting
    auto_checkpointing: AutoCheckpointing | None
    recomputation: Recomputation

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        options, fusion = self.setting.options, self.setting.fusion
        if torch.compiler.is_compiling():  # by the user, around blocks of their own
            return self.recomputation(options.keep or Keep.INPUT, forward, *args, **kwargs)
        call = Call(self.block.module, args, kwargs)
        tile = self.setting.mlp_tile
        if not torch.is_grad_enabled():
            return self._run(forward, tile, {}, *args, **kwargs)
        if self.auto_checkpointing is not None:
            needs_tiles = self.auto_checkpointing.enter(self.index, call)
            if options.tile_size == "auto" and not needs_tiles:
                tile = None
        tiled = tile is not None and bool(self.block.norms or self.block.mlps)
        fused = {} if fusion is None else fusion.wrappers(self.block, call, tiled)
        run = partial(self._run, forward, tile, fused)
        keep = options.keep if self.auto_checkpointing is None else self.auto_checkpointing.keep(self.index, call, run)
        assert keep is not None
        return self.recomputation(keep, run, *args, **kwargs)

    def _run(self, forward: Callable[..., Any], tile: int | None, fused: Wrappers, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block fused as a whole, or else with its parts fused and, around that, tiled."""
        if self.block.module in fused:
            return fused[self.block.module](forward, *args, **kwargs)
        with wrapped(fused), wrapped({} if tile is None else tiling_wrappers(self.block, tile)):
            return forward(*args, **kwargs)
