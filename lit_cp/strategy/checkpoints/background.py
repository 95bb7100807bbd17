"""Write checkpoints while training goes on.

Training waits only for a copy in host memory. A thread on each rank then does what a blocking save does, in the order
of the calls and over a gloo group of its own. So an older checkpoint is removed only once its successor is whole.
"""

import copy
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_cp.comm.agreement import agree
from lit_cp.strategy.checkpoints import writing
from lit_cp.strategy.checkpoints.location import Location
from lit_cp.transforms.fsdp import local_part
from lit_cp.transforms.mesh import Mesh

_AT_ONCE = 2  # checkpoints of one step that may be under way, as ModelCheckpoint's best and last are
_USABLE = 0.8  # of a node's free memory


class Background:
    """All ranks make the same calls. A failure stops all later work, and is raised by the next call that waits."""

    def __init__(self, mesh: Mesh, timeout: timedelta) -> None:
        self._mesh, self._group = mesh, dist.new_group(backend="gloo", timeout=timeout)
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._steps: list[int | None] = []  # of the saves since the last wait
        self._spare: dict[object, list[Tensor]] = {}  # host memory to use again, by shape and kind
        self._lent: list[Tensor] = []
        self.will_exist: dict[Location, bool] = {}  # once the work since the last wait is done
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="lit_cp checkpoints", daemon=True)
        self._thread.start()

    def write(self, path: Location, shards: dict[str, Any] | None, rest: dict[str, Any], resumable: bool) -> None:
        step = rest.get("global_step")
        if self._steps and (self._steps[-1] != step or len(self._steps) >= _AT_ONCE):
            self.wait()
        contents = shards, rest if dist.get_rank() == 0 else {}
        try:
            snapshot, fault = self._snapshot(contents, 1 if shards is None else self._mesh.ranks_per_node), None
        except Exception as error:  # such as an object that cannot be copied, which a blocking save will name
            snapshot, fault = None, error
        if agree(
            self._mesh.world, {"the operation": "copying a checkpoint"}, "All ranks must save.", fault is not None
        ):
            rank_zero_warn(f"Training waits for this checkpoint: a rank could not copy it ({fault or 'not rank 0'}).")
            self.wait()
            self._spare.clear()
            writing.write(path, self._mesh.world, shards, rest, resumable)
            return
        self._steps.append(step)
        self.will_exist[path] = True
        self._jobs.put(partial(writing.write, path, self._group, snapshot[0], snapshot[1], resumable))

    def remove(self, path: Location) -> None:
        self.will_exist[path] = False
        self._jobs.put(partial(writing.remove_together, path, self._group))

    def wait(self) -> None:
        """Until all that was asked for is on disk."""
        self._jobs.join()
        for x in self._lent:
            self._spare.setdefault(_kind(x), []).append(x)
        self._steps, self._lent, self.will_exist = [], [], {}
        error, self.error = self.error, None
        if error is not None:
            raise error

    def close(self, at_once: bool = False) -> None:
        """A save that is left `at_once` is as one that was killed."""
        self._jobs.put(None)
        if at_once:
            return
        try:
            self.wait()
        finally:
            self._thread.join()
            self._spare.clear()
            with suppress(RuntimeError, ValueError):  # the job's groups may have ended already
                dist.destroy_process_group(self._group)

    def _work(self) -> None:
        if self._mesh.device.type == "cuda":
            torch.cuda.set_device(self._mesh.device)  # or torch's writer would open the node's first card
        while (job := self._jobs.get()) is not None:
            try:
                if self.error is None:
                    job()
            except BaseException as error:
                self.error = error
            finally:
                job = None
                self._jobs.task_done()
        self._jobs.task_done()

    def _snapshot(self, contents: Any, ranks: int) -> Any:
        """`ranks` of this node each copy about as much."""
        tensors: dict[int, Tensor] = {}
        _collect(contents, tensors)
        spare = {key: free.pop() if (free := self._spare.get(_kind(x))) else None for key, x in tensors.items()}
        needed = sum(local_part(x).nbytes for x in tensors.values() if spare[id(x)] is None)
        if needed * ranks > _USABLE * psutil.virtual_memory().available:
            raise MemoryError(f"its {needed / 1e9:.1f} GB do not fit in free host memory")
        copies: dict[int, Any] = {}
        with torch.no_grad():
            for key, x in tensors.items():
                if (room := spare[key]) is None:
                    room = x.detach().to("cpu", copy=True, non_blocking=True)  # from a GPU, into pinned memory
                else:
                    local_part(room).copy_(local_part(x), non_blocking=True)
                copies[key] = room
        if self._mesh.device.type == "cuda":
            torch.cuda.synchronize(self._mesh.device)
        self._lent += [x for x in copies.values() if type(local_part(x)) is Tensor and x.layout == torch.strided]
        return copy.deepcopy(contents, copies)


def _collect(value: Any, tensors: dict[int, Tensor]) -> None:
    if isinstance(value, Tensor):
        tensors[id(value)] = value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float | str):
                _collect(item, tensors)


def _kind(x: Tensor) -> object:
    sharding = (x.device_mesh, x.placements) if isinstance(x, DTensor) else None
    return type(local_part(x)), x.layout, x.shape, x.dtype, sharding
