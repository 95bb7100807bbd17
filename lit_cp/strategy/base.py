"""What the Trainer and Fabric strategies share: their arguments, the mesh, and how values are reduced.

Lightning takes every rank for a data-parallel one. Here the tensor and context ranks that hold one batch, called peers,
together count as one. So samplers, sums, all-gathers and metrics go over the data ranks alone, and peers share the
global random generators, so that what the user's code draws for a batch is the same on all of them.
"""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_cp.compat import lightning_compat
from lit_cp.context.group import ContextParallelGroup
from lit_cp.context.kernels import describe_kernels, kernels_for
from lit_cp.distributed.groups import host_group
from lit_cp.distributed.rank_sync import agree, failing_together
from lit_cp.kernels.base import Kind
from lit_cp.models.parallelize import Parallelized, parallelize, parallelized
from lit_cp.parallel import host_cpus
from lit_cp.parallel.full_tensors import accept_whole_weights
from lit_cp.parallel.host_memory import require_room_for_offload
from lit_cp.parallel.mesh import Mesh, build_mesh, degrees_for
from lit_cp.parallel.options import Options
from lit_cp.parallel.parallel_context import TokenCounts
from lit_cp.parallel.parameters.adoption import Originals
from lit_cp.strategy import deep_copy, hints, launch, logged_values, metrics, random_streams
from lit_cp.strategy.sync_points import RankSync
from lit_cp.weights.saving import allow_saving

T = TypeVar("T")

TRUE_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_RANK_SYNC = "_lit_cp_rank_sync"  # on a sharded module, whose wrappers keep to it under later Trainers


def tasks_with_own_gpu() -> int:
    """Count a node's SLURM tasks if each is shown one GPU of its own, as under --gpus-per-task=1; otherwise 0."""
    binding = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")
    # Either the variable's name says that it is about GPUs, or its value does.
    is_bound = any(name in os.environ and "gpu" in (name + os.environ[name]).lower() for name in binding)
    if not is_bound or TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return 0
    tasks = int(os.environ["SLURM_NTASKS"]) // int(os.environ.get("SLURM_NNODES", 1))
    return tasks if torch.cuda.device_count() == 1 else 0


def _is_default(group: Any) -> bool:
    """Whether the caller named no group. Lightning turns None into the world before it asks the strategy."""
    return group is None or group is dist.group.WORLD


def _all_reduce(tensor: Tensor, group: Any, reduce_op: Any) -> Tensor:
    """All-reduce in place. Lightning's own starts with a barrier, which on a GPU makes the host wait for the device."""
    group = dist.group.WORLD if group is None else group
    name = reduce_op.upper() if isinstance(reduce_op, str) else None
    is_mean = name in ("MEAN", "AVG")
    divides = is_mean and dist.get_backend(group) == "gloo"  # which cannot average
    if divides or reduce_op is None:
        reduce_op = dist.ReduceOp.SUM
    elif name is not None:
        reduce_op = dist.ReduceOp.AVG if is_mean else getattr(dist.ReduceOp, name)
    if group.size() == 1:
        return tensor
    dist.all_reduce(tensor, reduce_op, group)
    return tensor.copy_(tensor / group.size()) if divides else tensor


class ContextParallelBase:
    """Tensor and context parallelism, with FSDP2 over the data and context ranks."""

    # From the Lightning strategy that this is mixed into.
    accelerator: Any
    cluster_environment: Any
    num_nodes: Any
    parallel_devices: Any
    num_processes: Any
    root_device: Any
    _setup_distributed: Any

    rank_sync: RankSync  # once the ranks have met

    def __init__(
        self,
        context_parallel_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int = 1,
        ulysses_size: int | Literal["auto", "all"] = "auto",
        fp8: bool = False,
        activation_checkpointing: bool | Literal["keep_attention", "auto"] = False,
        activation_offload: bool = False,
        cpu_offload: bool = False,
        tile_size: int | Literal["auto"] | None = "auto",
        *,
        shard_size: int | Literal["auto"] = "auto",
        data_parallel_size: int | Literal["auto"] = "auto",
        expert_parallel_size: int = 1,
        sequence_parallel: bool = True,
        share_prefixes: bool | Literal["auto"] = "auto",
        gather_bf16: bool = False,
        fuse: bool | Literal["auto"] = "auto",
        activation_memory: float | None = None,
        kernel: str = "auto",
        check_model: bool = True,
        weight_loss_by_tokens: bool | None = None,
        timeout: timedelta | float = timedelta(minutes=10),
        save_distributed_checkpoint: bool = True,
        resume_with_changes: bool = False,
        process_group_backend: str | None = None,
    ) -> None:
        """Tensor and context parallelism, with FSDP2 over the data and context ranks.

        Args:
            context_parallel_size: ranks that share each sequence; "auto" is all that tensor parallelism leaves.
            tensor_parallel_size: ranks that share each weight matrix, following the model's tp_plan.
            ulysses_size: 1 is ring attention, context_parallel_size or "all" is Ulysses, and another divisor a hybrid.
                "auto" gives each batch the size that sends least, inside a node, with equally many heads on each rank.
            fp8: send attention's forward activations as FP8. This is the one option that is not exact.
            activation_checkpointing: recompute each layer in backward. "keep_attention" recomputes all but attention.
                "auto" recomputes, and then offloads, only as many layers as memory demands.
            activation_offload: checkpoint each layer, and keep its input in host memory.
            cpu_offload: keep parameters, gradients and optimizer state in host memory.
            tile_size: tokens at a time in the loss and the MLP. "auto" tiles the MLP only with checkpointing; None
                tiles nothing.
            shard_size: ranks over which parameters are sharded, such as one node's; the rest replicate them.
            data_parallel_size: ranks with different batches; "auto" is what the other two sizes leave.
            expert_parallel_size: ranks over which each layer's experts are sharded. They are some of the data, context
                and tensor ranks, and no further ones.
            sequence_parallel: shard a Hugging Face model's tokens over the tensor ranks between the regions of its
                tp_plan, as Megatron's sequence parallelism does.
            share_prefixes: compute once the tokens with which several rows or packed documents begin, in a Hugging
                Face model. "auto" does so where it is exact and pays; True always, and refuses what would not be exact.
            gather_bf16: compute with bf16 copies of fp32 weights. It halves weight traffic and stored activations,
                and rounds more than bf16-mixed alone does.
            fuse: compile each layer, so that the work between its matrix products runs fused. "auto" does so for
                Hugging Face models on CUDA; True anywhere, and for your own blocks too.
            activation_memory: the GB that activation_checkpointing="auto" may fill; by default what is free.
            kernel: the attention kernel's name, or "auto" for the fastest that supports each call.
            check_model: verify on a short input that a Hugging Face model shards exactly, and refuse it otherwise.
            weight_loss_by_tokens: make a step's gradient that of one batch with all its labelled tokens, across
                data ranks and accumulation. Trainer only. By default it is the module's attribute of that name, or
                off; `lit-cp fit` turns it on.
            timeout: how long a collective may wait, as a timedelta or in seconds.
            save_distributed_checkpoint: write a folder of shards, or if False one file from rank 0.
            resume_with_changes: resume a checkpoint of another model or of other data, which is otherwise refused.
                The weights, and the count of batches in the epoch, are still the checkpoint's. Trainer only.
            process_group_backend: by default NCCL on GPUs and gloo on CPUs.
        """
        given = locals()  # each field of Options is the argument of the same name
        self.options = Options(**{field.name: given[field.name] for field in fields(Options)})
        self.weight_loss_by_tokens = weight_loss_by_tokens
        self.resume_with_changes = resume_with_changes
        self.timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if self.timeout <= timedelta():
            raise ValueError(f"timeout must be a positive number of seconds, but is {timeout}.")
        self._mesh: Mesh | None = None
        self._attention: Kind | None = None  # the first that is known, once a module is sharded; its dtype is set later
        self._originals: Originals | None = None  # the module's parameters from before `configure_model`
        lightning_compat.allow_16_mixed(ContextParallelBase)
        if "transformers" in sys.modules:
            from lit_cp.weights.hf.revisions import remember_revisions

            remember_revisions()
        super().__init__(  # type: ignore[call-arg]
            **self._parent_arguments(),
            save_distributed_checkpoint=save_distributed_checkpoint,
            process_group_backend=process_group_backend,
            timeout=self.timeout,
        )

    def _parent_arguments(self) -> dict[str, Any]:
        """Further arguments for the constructor of the Lightning strategy that this is mixed into."""
        return {}

    @property
    def mesh(self) -> Mesh:
        """The job's process groups. It exists from `setup()` and `configure_model()` on."""
        if self._mesh is None:
            raise RuntimeError("The ranks have not met yet. Use this from setup(), configure_model() or a later hook.")
        return self._mesh

    @property
    def group(self) -> ContextParallelGroup:
        """The context-parallel group: the ranks that shard this rank's sequences.

        Pass it to `lit_cp.attention` in your own blocks. It exists from `setup()` and `configure_model()` on.
        """
        return self.mesh.group

    @property
    def is_first_peer(self) -> bool:
        """Whether this is the first of the tensor and context ranks that hold the same batch.

        It is True on one rank for each data-parallel rank: the one that should write that batch's predictions.
        """
        return dist.get_rank(self.mesh.peers) == 0

    def broadcast_to_peers(self, value: T) -> T:
        """Return the first peer's `value`, which may be any picklable object, on all ranks that hold its batch.

        It is for what they must agree on and cannot each compute alike, such as rewards from a judge, or answers from
        a server. All of them must call it; other data ranks need not.
        """
        self.rank_sync.before_use("broadcast_to_peers()", by_peers=True)
        sent = [value]
        dist.broadcast_object_list(sent, group=host_group(self.mesh.peers), group_src=0)
        # A tensor from the first peer's card would otherwise stay on that card.
        return apply_to_collection(
            sent[0], Tensor, lambda x: x if x.is_cpu else x.to(self.root_device), allow_frozen=True
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The data-parallel size and rank, as `num_replicas` and `rank` for a `DistributedSampler`.

        Tensor and context ranks that must hold the same batch get the same `rank`. Use it in place of the world size
        and the global rank to build your own sampler, or to shard an `IterableDataset`.
        """
        return {"num_replicas": self.mesh.data.size(), "rank": dist.get_rank(self.mesh.data)}

    def expert_load(self, module: nn.Module | None = None) -> Tensor:
        """Return each expert's fraction of its layer's tokens, as `[layers, experts]`, to monitor load balancing.

        It covers the latest forward pass of all ranks, so every rank must call it. Under Fabric, pass the module.
        """
        return self._find_sharded(module).load.fractions(self.mesh.world, self.mesh.device)

    def token_counts(self, module: nn.Module | None = None) -> TokenCounts:
        """Return how many tokens a Hugging Face model was `given` in the latest forward pass, and how many `computed`.

        They differ where rows share a prefix. They are this data rank's, and take no message. Under Fabric, pass the
        module.
        """
        return self._find_sharded(module).token_counts()

    def _find_sharded(self, module: nn.Module | None) -> Parallelized:
        found = (parallelized(part) for part in (module or getattr(self, "model", None) or nn.Identity()).modules())
        if (done := next(filter(None, found), None)) is None:
            raise RuntimeError("No module is sharded yet. Call this after set-up and, under Fabric, pass the module.")
        return done

    def describe(self, precision: str) -> str:
        """Return the start-up line, which names the mesh and the attention kernels. It sends nothing."""
        kernels = describe_kernels(self.group, self._attention_kind(precision))
        text = f"mesh: {self.mesh} on {self.root_device.type}; attention kernel: {kernels}"
        if len(sizes := self.group.ulysses_sizes) > 1:
            text += f"; each batch takes the Ulysses size of {sizes} that sends least"
        return text

    def _attention_kind(self, precision: str) -> Kind:
        """What the model's attention will ask of a kernel. Users' own blocks have not run yet, so theirs is a guess."""
        dtype = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}.get(precision.split("-")[0])
        dtype = dtype or self._main_dtype()
        if self._attention is None:
            return Kind(self.root_device, dtype, 64, 64)
        return self._attention._replace(dtype=dtype)

    def _main_dtype(self) -> torch.dtype:
        """The dtype that the model computes in without autocast: that of most weights, or of their bf16 copies."""
        sizes: Counter[torch.dtype] = Counter()
        model = getattr(self, "model", None)  # Fabric's strategy has none
        if model is not None:
            for parameter in model.parameters():
                sizes[parameter.dtype] += parameter.numel() if parameter.is_floating_point() else 0
        dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
        return torch.bfloat16 if self.options.gather_bf16 else dtype

    # Lightning's own collectives. A rank that has failed in set-up, or that uses the model alone, would never come.

    def _before_collective(self, name: str, group: Any = None) -> None:
        """Sync the ranks ahead of one of Lightning's collectives, unless it runs in a group of the user's own."""
        if self._mesh is None:
            return
        # A sync among peers would check none of the ranks that this collective waits for.
        if group is self._mesh.data and self._mesh.peers.size() > 1:
            return
        if _is_default(group) or group is self._mesh.data:
            self.rank_sync.before(name)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Wait for all ranks."""
        self._before_collective("a barrier")
        super().barrier(*args, **kwargs)  # type: ignore[misc]

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return rank `src`'s object on every rank."""
        self._before_collective("a broadcast")
        return super().broadcast(obj, src)  # type: ignore[misc]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """All-gather a tensor, by default over the data ranks, so that each sample appears once."""
        group = self.mesh.data if _is_default(group) else group
        self._before_collective("an all-gather", group)
        return lightning_compat.all_gather(tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Return whether all ranks say True or, without `all`, whether any does. It runs on the host."""
        self._before_collective("a yes-or-no vote")
        facts = {"the operation": "a yes-or-no vote"}
        # `agree` tells whether any rank has voted, so for "all" the ranks vote if they say no.
        vote = not decision if all else bool(decision)
        any_voted = bool(agree(self.mesh.world, facts, "All ranks must vote.", vote=vote))
        return not any_voted if all else any_voted

    def _reduce(self, tensor: Any, group: Any, reduce_op: Any) -> Any:
        """All-reduce a tensor. Peers hold the same samples, so a sum goes over the data ranks alone."""
        if not isinstance(tensor, Tensor) or self._mesh is None:
            return tensor
        is_sum = reduce_op.lower() == "sum" if isinstance(reduce_op, str) else reduce_op == dist.ReduceOp.SUM
        group = self.mesh.data if is_sum and _is_default(group) else group
        self._before_collective("a reduction", group)
        return _all_reduce(tensor, group, reduce_op)

    def _check_launch(self) -> None:
        """Refuse a job whose devices, tasks and degrees disagree, and divide its CPUs, before any process starts."""
        if [device.type for device in self.parallel_devices] == ["cuda"] and (tasks := tasks_with_own_gpu()):
            self.parallel_devices = self.parallel_devices * tasks
        environment = self.cluster_environment
        if launch.join_pods(environment):
            lightning_compat.set_world_ranks(self)
        launch.check(environment, self.num_processes, self.num_nodes)
        degrees_for(self.options, self.num_nodes * self.num_processes)
        host_cpus.limit_threads(host_cpus.cpus_per_rank(self.num_processes, isinstance(environment, SLURMEnvironment)))
        lightning_compat.count_cpus_with(host_cpus.host_cpus)

    def _meet(self, module: nn.Module | None = None) -> None:
        """Join the other ranks. A module that another Trainer has sharded keeps that Trainer's mesh."""
        self.accelerator.setup_device(self.root_device)
        self._setup_distributed()
        if module is not None and (done := parallelized(module)) is not None:
            if done.options != self.options:
                raise ValueError(
                    "This module is already sharded with other options. Build it anew, and load a checkpoint."
                )
            self._mesh = done.mesh
        if self._mesh is None:
            assert dist.group.WORLD is not None
            facts = {"the operation": "start-up", **vars(self.options)}
            agree(dist.group.WORLD, facts, "Give every rank the same strategy arguments.")
            self._mesh = build_mesh(self.options, self.root_device, self.num_processes, self.timeout)
        self._device_mesh = self._mesh.device_mesh
        if module is not None and parallelized(module) is None:
            self._originals = Originals(module)
        earlier = None if module is None else vars(module).get(_RANK_SYNC)
        self.rank_sync = earlier or RankSync(self._mesh)
        self.share_random_stream()

    def _parallelize(self, module: nn.Module, precision: str) -> Parallelized:
        """Shard the module, and let the user's code load, save, copy and measure it as on one device.

        A module that an earlier run has sharded stays as it is. Every rank must call it.
        """
        fresh = parallelized(module) is None
        if fresh:
            self._require_room_for_offload(module, precision)
        plain = deep_copy.note_plain(module) if fresh else {}
        originals, self._originals = self._originals or Originals(nn.Identity()), None
        if fresh:
            originals.hold(module, self.root_device)
        done = parallelize(module, self.mesh, self.options, TRUE_DTYPES.get(precision))
        if fresh:
            vars(module)[_RANK_SYNC] = self.rank_sync
            done.fsdp_root.announce, done.fsdp_root.compare = self.rank_sync.before_use, self.rank_sync.before_pass
            done.fsdp_root.note_write, done.fsdp_root.note_hook = self.rank_sync.note_write, self.rank_sync.note_hook
            done.fsdp_root.note_operands = self.rank_sync.values.note_operands
            done.fsdp_root.explain = hints.explain_dtensors
            originals.adopt(module, self.mesh, done.fsdp_root, rank_zero_warn)
            self.rank_sync.values.watch(module)
            accept_whole_weights(module.modules())
            allow_saving(module.modules(), self.rank_sync.before_use)
            logged_values.note_job(module, self.mesh, self.rank_sync)
            lightning_compat.wrap_grad_norm(logged_values.grad_norm)
            deep_copy.allow_copies(plain, self.rank_sync)
        self.share_random_stream()
        metrics.move_to_device(module, self.mesh)
        if attention := next(filter(None, (model.attention for model in done.language_models)), None):
            sizes = attention.head_dim, attention.value_dim or attention.head_dim
            self._attention = Kind(self.root_device, torch.float32, *sizes, attention.softcap, attention.dropout)
        if self._attention is not None and self.options.kernel == "auto" and self.root_device.type != "cpu":
            kernels_for(self.group, self._attention_kind(precision))  # now, so that the start-up line names the winner
        in_node_ranks = self.group.ulysses_size * self.mesh.degrees.tensor
        if fresh and self.num_nodes > 1 and self.num_processes % in_node_ranks:
            rank_zero_warn(
                f"A Ulysses or tensor group crosses nodes, which is slow: Ulysses × tensor size is {in_node_ranks}, "
                f"and a node has {self.num_processes} device(s). Choose sizes whose product divides that number."
            )
        return done

    def _require_room_for_offload(
        self, module: nn.Module, precision: str, optimizers: Sequence[Optimizer] = ()
    ) -> None:
        """Refuse `cpu_offload` where even an equal share of the state is too much for a node. All ranks call it."""
        if not self.options.cpu_offload:
            return
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        with_moments = {id(parameter) for group in groups if "betas" in group for parameter in group["params"]}
        total = 0
        for parameter in module.parameters():
            copies = 1 if not parameter.requires_grad else 4 if id(parameter) in with_moments else 2
            itemsize = min(TRUE_DTYPES.get(precision, parameter.dtype).itemsize, parameter.dtype.itemsize)
            total += copies * parameter.numel() * itemsize
        what = "weights, gradients and optimizer state" if with_moments else "weights and gradients"
        with failing_together(self.mesh.world, "checking the host's memory"):
            require_room_for_offload(total * self.mesh.ranks_per_node / self.mesh.world.size(), what)

    def share_random_stream(self) -> None:
        """Give peers the first peer's states of torch's, NumPy's and Python's global generators."""
        mine = random_streams.state_checksum(self.mesh)
        random_streams.equalise(self.rank_sync.among_peers("going on with training", mine), self.mesh)
