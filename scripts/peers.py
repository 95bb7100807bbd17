"""The contestants of the attention benchmark. Each builder returns a forward and backward pass, or None if it cannot.

The peers call the same fused kernels as lit_cp. On one causal document they do so without lit_cp's finer CPU tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import lit_cp

Pass = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    name: str
    heads: int
    kv_heads: int
    documents: tuple[int, ...]
    window: int | None = None
    head_dim: int = 64
    softcap: float | None = None

    @property
    def bounds(self) -> list[int]:
        return list(accumulate(self.documents, initial=0))

    @property
    def is_plain(self) -> bool:
        return len(self.documents) == 1 and self.window is None and self.softcap is None

    def tensors(self, tokens: int, device: torch.device) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        shapes = [(1, tokens, n, self.head_dim) for n in (self.heads, self.kv_heads, self.kv_heads, self.heads)]
        return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def _pass(attend: Callable[..., Tensor], tensors: list[Tensor]) -> Pass:
    inputs = [x.requires_grad_() for x in tensors[:3]]
    return lambda: torch.autograd.grad(attend(*inputs), inputs, tensors[3])


def ours(work: Workload, device: torch.device, group: lit_cp.ContextParallelGroup) -> Pass:
    layout = group.layout(work.bounds[-1], cu_seqlens=work.bounds, window=work.window)
    attend = partial(lit_cp.attention, layout=layout, softcap=work.softcap)
    return _pass(attend, work.tensors(layout.local_tokens, device))


def whole_attention(work: Workload) -> Callable[..., Tensor]:
    """On one device: SDPA where it applies, and lit_cp's own kernel calls for documents and windows."""
    if work.is_plain:
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return lambda *qkv: sdpa(*(x.transpose(1, 2) for x in qkv), is_causal=True, enable_gqa=True).transpose(1, 2)
    layout = lit_cp.ContextParallelGroup.alone().layout(work.bounds[-1], cu_seqlens=work.bounds)
    return lambda *qkv: lit_cp.attention(*qkv, layout, window=work.window, softcap=work.softcap)


def one_process(work: Workload, device: torch.device) -> Pass:
    return _pass(whole_attention(work), work.tensors(work.bounds[-1], device))


def no_exchange(work: Workload, device: torch.device) -> tuple[Pass, float]:
    """The control, and the part of its time that counts. It shows what the machine allows.

    Every rank works alone, with lit_cp's kernel calls, on its share of the heads. If they do not divide, it takes all.
    """
    ranks, alone = dist.get_world_size(), lit_cp.ContextParallelGroup.alone()
    if work.kv_heads % ranks:
        return ours(work, device, alone), 1 / ranks
    return ours(replace(work, heads=work.heads // ranks, kv_heads=work.kv_heads // ranks), device, alone), 1


def torch_ring(work: Workload, device: torch.device) -> Pass | None:
    """torch's load-balanced ring loop."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as ring

    if not work.is_plain:
        return None
    ring._cp_options.enable_load_balance, ring._cp_options.rotate_method = True, ring._RotateMethod.ALL_TO_ALL
    q, k, v, dout = (x.transpose(1, 2) for x in work.tensors(work.bounds[-1] // dist.get_world_size(), device))
    aten, group = torch.ops.aten, dist.group.WORLD

    def backward_kernel(query: Tensor, key: Tensor, value: Tensor, logsumexp: Tensor, **rest: Any) -> Any:
        tensors = (rest["grad_out"], query, key, value, rest["out"], logsumexp.contiguous())
        if device.type == "cpu":
            return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, rest["is_causal"])
        sizes = (None, None, query.shape[2], key.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(*tensors, *sizes, 0.0, rest["is_causal"], *rest["rng"])

    def run() -> object:
        cpu = device.type == "cpu"
        kernel = aten._scaled_dot_product_flash_attention_for_cpu if cpu else aten._scaled_dot_product_flash_attention
        out, lse, *rest = ring._templated_ring_attention(group, 2, kernel, q, k, v, is_causal=True)
        gradients = ring._templated_ring_attention_backward(
            group, 2, backward_kernel, dout, "grad_out", q, k, v, out, lse, is_causal=True, rng=rest[4:6]
        )
        return [x + 0 for x in gradients[1:3]]  # they arrive lazily

    return run


def deepspeed_ulysses(work: Workload, device: torch.device) -> Pass | None:
    """Needs `pip install deepspeed`, and a KV head for each rank."""
    if find_spec("deepspeed") is None or work.kv_heads < dist.get_world_size():
        return None
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    deepspeed.comm.init_distributed(dist.get_backend(), dist_init_required=False, verbose=False)
    attend = DistributedAttention(whole_attention(work), dist.group.WORLD, scatter_idx=2, gather_idx=1)
    return _pass(lambda *qkv: attend(*qkv, 0), work.tensors(work.bounds[-1] // dist.get_world_size(), device))


def ringmaster_ulysses(work: Workload, device: torch.device) -> Pass | None:
    """Axolotl's Ulysses. Needs `pip install axolotl-ringmaster`, and KV heads that the ranks divide.

    Its rings are left out: on a CPU they have only a reference kernel that forms all the scores.
    """
    ranks = dist.get_world_size()
    if find_spec("ringmaster") is None or work.kv_heads % ranks:
        return None
    import ringmaster
    from transformers import AttentionInterface

    whole, module = whole_attention(work), torch.nn.Identity()

    def inner(module: object, *heads_first: Tensor, **options: Any) -> tuple[Tensor, None]:
        return whole(*(x.transpose(1, 2) for x in heads_first[:3])), None

    AttentionInterface.register("whole", inner)
    config = ringmaster.RingmasterConfig(size=ranks, backend=ringmaster.Backend.ULYSSES)
    runtime = ringmaster.setup(config, num_kv_heads=work.kv_heads, device_type=device.type, inner_attn="whole")
    attention = AttentionInterface()[runtime.attn_implementation]

    def attend(*qkv: Tensor) -> Tensor:
        return attention(module, *(x.transpose(1, 2) for x in qkv), None)[0]

    return _pass(attend, work.tensors(work.bounds[-1] // ranks, device))
