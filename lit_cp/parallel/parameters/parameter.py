"""One parameter's tie to FSDP: its memory, its gradient, and its gathered copy.

FSDP goes on working with its own DTensor, and the user's object shares that DTensor's memory. What changes is what a
module holds. FSDP would leave its DTensor there between passes; here the user's object goes back instead. The gathered
copy is there only while the module's `forward` may run, and a write to it, which would be lost, is refused.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from lit_cp.compat import torch_compat
from lit_cp.compat.fsdp_compat import FsdpParameter
from lit_cp.parallel.fsdp_root import in_backward
from lit_cp.parallel.parameters.gathered_copies import WRITES, Writes
from lit_cp.parallel.parameters.global_tensor import (
    GlobalTensor,
    parameter_of,
    shards_for,
    shards_sharing,
    user_attributes,
)
from lit_cp.parallel.parameters.operators import Value
from lit_cp.parallel.parameters.shards import Job, Shards
from lit_cp.parallel.parameters.slices import Slice

if TYPE_CHECKING:
    from lit_cp.parallel.parameters.backward import Backward

STANDS_FOR = "_lit_cp_stands_for"  # on a tensor that an optimizer may hold in place of the module's parameter


def become_global(original: Tensor | None, value: Value, requires_grad: bool) -> GlobalTensor:
    """Turn a Parameter into a GlobalTensor with this value. It stays the same object, and keeps its attributes."""
    x = GlobalTensor.of(value).requires_grad_(requires_grad)
    if original is not None and torch_compat.can_become(original):
        vars(original).update(vars(x))
        x = torch_compat.become(original, x)
    vars(x)[torch_compat.IS_PARAMETER] = True
    return x


def mirrored(tensors: Iterable[Tensor]) -> list[Shards]:
    """Return the shards of those of these parameters, and of their gradients, that have mirrors."""
    return [shards for parameter in filter(None, map(parameter_of, tensors)) for shards in parameter.mirrored()]


class ShardedParameter:
    """A parameter that FSDP or tensor parallelism has sharded. `tensor` is the object that the script sees."""

    def __init__(
        self,
        name: str,
        original: Tensor | None,
        fsdp: FsdpParameter | Slice,
        job: Job,
        backward: "Backward",
        in_root: bool,
    ) -> None:
        self.name = name
        self.fsdp = fsdp
        self.backward = backward
        self._job = job
        self._in_root = in_root
        self.lent_device: torch.device | None = None
        self._shown: Tensor | None = None  # the gathered copy, while modules hold it
        self._places = [(torch_compat.tensor_tables(module)[0], key) for module, key in fsdp.places]
        # The object that `.grad` returns, for as long as FSDP's gradient lives. It is no attribute of that, since the
        # garbage collector cannot follow a tensor's `.grad`, and a cycle through it would keep the model for ever.
        self._gradients = WeakTensorKeyDictionary()

        fsdp.take_over(self._swap)
        shard = fsdp.shard
        self.shards = Shards(job.sharding_of(shard), torch_compat.local_of(shard), [self])
        job.is_offloaded |= self.shards.local.device.type != job.mesh.device.type
        user_hooks = torch_compat.take_gradient_hooks(original)
        self.tensor = become_global(original, Value(self.shards), shard.requires_grad)
        self.hooks = backward.watch(self, *user_hooks)
        self.tensor._lit_cp_parameter = self
        vars(shard)[STANDS_FOR] = self.tensor
        for table, key in self._places:
            table[key] = self.tensor

    # The gathered copy

    @property
    def gathered(self) -> Tensor | None:
        """FSDP's gathered copy, while it holds the values."""
        return self.fsdp.gathered

    def _swap(self, copy: Tensor | None) -> None:
        """FSDP calls this when it has gathered the parameter, and with None before it frees the copy."""
        if self._in_root:
            self._report_device_of(copy)
        if copy is None:
            self.hide_copy()
            return
        if not self._in_root or self._job.root.in_call:
            self.show_copy(copy)

    def _report_device_of(self, copy: Tensor | None) -> None:
        """Report the copy's device while there is one, though the shard is offloaded.

        A step asks a weight where to put its inputs, as `model.device` does.
        """
        device = None if copy is None or copy.device == self.shards.local.device else copy.device
        if device != self.lent_device:
            self.lent_device = device
            torch_compat.set_native(self.tensor, "data", GlobalTensor.of(Value(self.shards)))

    def require_in_place(self) -> None:
        """Refuse a module that holds another tensor than this one, which FSDP would neither gather nor train."""
        if self._shown is None and any(table.get(key) is not self.tensor for table, key in self._places):
            raise ValueError(
                f"{self.name} has been replaced or removed since the module was sharded, as by functional_call, "
                "pruning, a parametrization, resizing or load_state_dict(assign=True). A sharded module runs only with "
                "its own parameters. Change its structure before set-up, and its values in place, as with "
                "`weight.data.copy_(values)` or `weight.data.mul_(mask)`."
            )
        if self.shards.local.dtype != self.fsdp.gathers_from:
            raise ValueError(
                f"{self.name} has been cast from {self.fsdp.gathers_from} to {self.shards.local.dtype} since the "
                "sharded module first ran. Cast the module before set-up, or choose it with `precision`."
            )

    def show_copy(self, copy: Tensor) -> None:
        """Put the gathered copy in the modules, for their `forward`."""
        self.backward.note_forward(self)
        vars(copy).update(user_attributes(self.tensor))
        vars(copy)[WRITES] = Writes(copy)
        self._shown = copy
        for table, key in self._places:
            if table.get(key) is self.tensor:
                table[key] = copy

    def hide_copy(self) -> None:
        """Put the user's object back, and take over what `forward` has done to the copy."""
        if self._shown is None:
            return
        copy = self._shown
        self._shown = None
        for table, key in self._places:
            if table.get(key) is copy:
                table[key] = self.tensor
        if vars(copy).pop(WRITES).any():
            self._job.root.lost_write = self.name
        if copy.requires_grad != self.fsdp.shard.requires_grad:
            self.tensor.requires_grad = copy.requires_grad

    def after_write(self, whole: Tensor | None) -> None:
        """Let the next forward pass see what has been written to the shards. `whole` has the new values, if given."""
        root = self._job.root
        if root.in_call or self._shown is not None:  # recomputation and tiling would repeat the write
            root.lost_write = self.name
            return
        self.backward.note_write(self)
        if root.in_step or in_backward():
            self.fsdp.wait_for_writes()
        copy = self.gathered
        if copy is None or copy is self.fsdp.shard:
            return
        if whole is None:
            self._job.announce(f"writing to {self.name}")
            whole = self.shards.all_gather()
        self._refresh(copy, whole)

    @torch.no_grad()
    def _refresh(self, copy: Tensor, whole: Tensor) -> None:
        """Put the new values into the gathered copy, which autograd may already hold."""
        if isinstance(copy, DTensor):
            whole, copy = self._job.sharding_of(copy).cut(whole), torch_compat.local_of(copy)
        torch_compat.native(copy, "data").copy_(whole)

    # Memory

    def move_to(self, shards: Shards, whole: Tensor | None) -> None:
        """Make `shards` the parameter's memory, as `p.data = x` does. `whole` has their values, if given."""
        self._job.require_in_step()
        if not shards.owners:
            shards.move_to(self.fsdp.as_storage(shards.local))
        self.shards.owners.remove(self)
        self.shards = shards
        shards.owners.append(self)
        self.fsdp.set_storage(shards.dtensor)
        self._job.note_write()
        self.after_write(whole)

    def mirrored(self) -> list[Shards]:
        """Return the shards of the weight and of the gradient, or those of the two that have mirrors."""
        if not self._job.has_mirrors:
            return []
        return [*([self.shards] if self.shards.mirrors else []), *self.mirrored_gradient()]

    def mirrored_gradient(self) -> list[Shards]:
        """Return the gradient's shards if they have mirrors."""
        gradient = self.gradient()
        return [] if gradient is None or not gradient._lit_cp_value.shards.mirrors else [gradient._lit_cp_value.shards]

    # The gradient

    def set_requires_grad(self, mode: bool) -> None:
        """Freeze or thaw FSDP's tensors too."""
        self.fsdp.set_requires_grad(mode)

    def gradient(self) -> GlobalTensor | None:
        """FSDP's gradient, as a GlobalTensor that shares its memory."""
        shard = self.fsdp.shard.grad
        if shard is None:
            return None
        if shard not in self._gradients:
            value = Value(Shards(self.shards.sharding, torch_compat.local_of(cast(DTensor, shard))))
            self._note_gradient(shard, GlobalTensor.of(value))
        return self._gradients[shard]

    def set_gradient(self, gradient: Tensor | None) -> None:
        """Give FSDP this gradient, of which a rank keeps its part if it is a whole tensor."""
        if gradient is None:
            self.fsdp.shard.grad = None
            return
        if gradient.shape != self.tensor.shape:
            raise ValueError(f"{self.name} has shape {tuple(self.tensor.shape)}, not {tuple(gradient.shape)}.")
        sharding, device = self.shards.sharding, self.shards.local.device
        shards, whole = shards_sharing(gradient, sharding, device)
        if whole is not None:
            self._job.root.note_hook()  # its mirror is brought up to date as backward ends
        # A new DTensor, since one that `shards` holds would make a cycle, and the gradient would outlive zero_grad.
        shard = self.fsdp.shard.grad = sharding.dtensor(shards.local.to(device))
        if shards.local.device != device:
            return
        is_same = type(gradient) is GlobalTensor and shards is gradient._lit_cp_value.shards
        if isinstance(gradient, GlobalTensor) and is_same and gradient.device == device and not gradient.requires_grad:
            self._note_gradient(shard, gradient)
        else:
            self._note_gradient(shard, GlobalTensor.of(Value(shards)))

    def _note_gradient(self, shard: Tensor, gradient: GlobalTensor) -> None:
        gradient._lit_cp_gradient_of = self
        self._gradients[shard] = gradient

    def as_sharded(self, gradient: Tensor) -> GlobalTensor:
        """Return a gradient that is whole or sharded as a sharded one."""
        return GlobalTensor.of(Value(shards_for(gradient, self.shards.sharding, self.shards.local.device)))
