"""Check that a model's tensor ranks may share its tokens, and find the regions that can end in a reduce-scatter."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_cp.compat.torch_compat import version
from lit_cp.context.group import ContextParallelGroup
from lit_cp.kernels.precision import full_precision
from lit_cp.models.hf.describe import describe
from lit_cp.models.hf.probe_model import quietly, stand_in, structure
from lit_cp.models.hf.shard import shard_model
from lit_cp.models.hf.thread_group import ThreadGroup, ThreadRows
from lit_cp.models.hf.verify import brief, fault_on_threads, observe, probe_batch, trainable
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.layers import Setting
from lit_cp.parallel.model_spec import Optimisation
from lit_cp.parallel.options import Options
from lit_cp.parallel.sequence_parallel import SequenceParallel
from lit_cp.parallel.tensor_parallel import Region


class Sharing(NamedTuple):
    fault: str | None
    ending_in_rows: frozenset[str] = frozenset()


@full_precision()
def verify_sequence_parallel(model: Any, given_up: tuple[Optimisation, ...] = ()) -> Sharing:
    def shard(own: Any, group: ThreadGroup) -> None:
        setting = Setting(Options(), torch.device("cpu"), tries_loss=False)
        alone = ContextParallelGroup.alone(kernel="tiled")
        shard_model(
            describe(own).without(given_up), alone, FsdpRoot(), setting, shares=SequenceParallel(ThreadRows(group))
        )

    with quietly():
        try:
            copy = trainable(stand_in(model))
            batch, watched = probe_batch(copy), structure(copy)
            with ExitStack() as hooks:
                verdicts = [(region.kind, _watch(region, hooks)) for region in describe(watched).regions]
                expected = observe(watched, batch)
        except Exception as error:
            return Sharing(f"the probe could not run it on one device ({brief(error)})")
        fault = fault_on_threads(copy, batch, expected, shard)
    others = {kind for kind, seen in verdicts if not (seen and all(seen))}
    return Sharing(fault, frozenset(kind for kind, _ in verdicts) - others)


def _watch(region: Region, hooks: ExitStack) -> list[bool]:
    """For each call of the region: whether it returned its row projection's very output."""
    projected: list[tuple[Tensor, int]] = []
    seen: list[bool] = []

    def after_region(module: Any, args: Any, out: Any) -> None:
        out = out[0] if isinstance(out, tuple) else out
        seen.append(len(projected) == 1 and projected[0][0] is out and projected[0][1] == version(out))
        projected.clear()

    def after_row(found: list[tuple[Tensor, int]], module: Any, args: Any, out: Tensor) -> None:
        found.append((out, version(out)))

    for name in (name for name, style in region.styles.items() if style == "rowwise"):
        hooks.enter_context(region.child(name).register_forward_hook(partial(after_row, projected)))
    hooks.enter_context(region.module.register_forward_hook(after_region))
    return seen
