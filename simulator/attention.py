"""Stand-ins for torch's flash and cuDNN attention operators, which only a CUDA build has.

Each checks its arguments as the real one does, and also refuses those that the real one would silently get wrong. It
holds the real one's workspace for the length of the call, and reports the query-key pairs that it was given.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from simulator import attention_math, events
from simulator.attention_math import Problem
from simulator.operators import aten, computes_values, launch, require

FLASH_BLOCK = 128  # flash's backward pads each sequence's rows by this many


def install() -> None:
    aten.impl("_flash_attention_forward", flash_forward, "CUDA")
    aten.impl("_flash_attention_backward", flash_backward, "CUDA")
    aten.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "CUDA")
    aten.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CUDA")


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, max_q: int, max_k: int,
    dropout_p: float, is_causal: bool, return_debug_mask: bool,
    *, scale: float | None = None, window_size_left: int | None = None, window_size_right: int | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The variable-length form: tensors are `[tokens, heads, head_dim]`, and lse is `[heads, tokens]`."""
    _check_flash(q, k, v, q_bounds, k_bounds)
    require(max_q > 1 or q.shape[1] == k.shape[1], "flash attention: max_q=1 takes a path that lays lse out otherwise")
    window = _flash_window(is_causal, window_size_left, window_size_right, max_k)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    rng_state, unused = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    if dropout_p:  # the seed comes from the device's generator, and backward finds it here
        rng_state.view(torch.int64).random_()
    with launch("flash attention", [out, lse], [q, k, v, q_bounds, k_bounds, rng_state]) as views:
        bounds = _read_bounds(views[5], len(q), max_q), _read_bounds(views[6], len(k), max_k)
        problem = Problem(*bounds, *window, _scale(scale, q), dropout_p, _seed(views[7], dropout_p))
        _count("flash forward", problem, q.shape[1])
        if computes_values():
            attention_math.forward(problem, *views[2:5], *views[:2])
    return out, lse, rng_state, unused, q.new_empty(0)


def flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, q_bounds: Tensor, k_bounds: Tensor,
    max_q: int, max_k: int, dropout_p: float, is_causal: bool, rng_state: Tensor, unused: Tensor,
    *, scale: float | None = None, window_size_left: int | None = None, window_size_right: int | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    _check_flash(q, k, v, q_bounds, k_bounds)
    _check_saved("flash attention", dout, out, q.dtype, q.shape, lse, (q.shape[1], len(q)))
    require(rng_state.dtype == torch.uint64 and rng_state.shape == (2,), "flash attention: rng_state must be 2 uint64")
    window = _flash_window(is_causal, window_size_left, window_size_right, max_k)
    dout, out = dout.contiguous(), out.contiguous()
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    workspace = q.new_empty(_flash_workspace(q, k, len(q_bounds) - 1), dtype=torch.uint8)
    read = [dout, q, k, v, out, lse, q_bounds, k_bounds, rng_state]
    with launch("flash attention backward", gradients, read) as views:
        bounds = _read_bounds(views[9], len(q), max_q), _read_bounds(views[10], len(k), max_k)
        problem = Problem(*bounds, *window, _scale(scale, q), dropout_p, _seed(views[11], dropout_p))
        _count("flash backward", problem, q.shape[1])
        if computes_values():
            attention_math.backward(problem, views[3:8], views[8], views[:3])
    del workspace
    return tuple(gradients)


def cudnn_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, compute_lse: bool,
    dropout_p: float = 0.0, is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Tensor | int | None, ...]:  # fmt: skip
    """Tensors are `[batch, heads, tokens, head_dim]`, and lse is `[batch, heads, tokens, 1]`."""
    problem = _cudnn_problem(q, k, v, bias, dropout_p, is_causal, scale)
    out = torch.empty_like(q) if q.shape[3] == v.shape[3] else q.new_empty(*q.shape[:3], v.shape[3])
    lse = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    with launch("cuDNN attention", [out, lse], [q, k, v]) as (host_out, host_lse, *inputs):
        _count("cudnn forward", problem, len(q) * q.shape[1])
        for row in range(len(q) if computes_values() else 0):
            attention_math.forward(problem, *_row_of([*inputs, host_out], row), host_lse[row, ..., 0])
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    return out, lse if compute_lse else None, None, None, q.shape[2], k.shape[2], seed, offset, None


def cudnn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, offset: Tensor,
    bias: Tensor | None, q_bounds: Tensor | None, k_bounds: Tensor | None, max_q: int, max_k: int,
    dropout_p: float, is_causal: bool, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    problem = _cudnn_problem(q, k, v, bias, dropout_p, is_causal, scale)
    _check_saved("cuDNN attention", dout, out, q.dtype, (*q.shape[:3], v.shape[3]), lse, (*q.shape[:3], 1))
    require((max_q, max_k) == (q.shape[2], k.shape[2]), "cuDNN attention: max_q and max_k must be the lengths")
    require(_strides(dout) == _strides(out), "cuDNN attention: dout must have the strides of out")
    require(lse.data_ptr() % 16 == 0, "cuDNN attention: lse must be aligned to 16 bytes")
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    workspace = q.new_empty(_cudnn_workspace(q, k, v), dtype=torch.uint8)
    with launch("cuDNN attention backward", gradients, [dout, q, k, v, out, lse]) as views:
        _count("cudnn backward", problem, len(q) * q.shape[1])
        for row in range(len(q) if computes_values() else 0):
            attention_math.backward(problem, _row_of(views[3:8], row), views[8][row, ..., 0], _row_of(views[:3], row))
    del workspace
    return tuple(gradients)


def _flash_workspace(q: Tensor, k: Tensor, sequences: int) -> int:
    """The bytes that `mha_varlen_bwd`, in torch's flash_api.cpp, allocates beside the gradients."""
    tokens, heads, head_dim = q.shape
    rows = (tokens + FLASH_BLOCK * sequences) * heads
    multiple = 32 if head_dim <= 128 else 64
    fp32_dq = 4 * rows * math.ceil(head_dim / multiple) * multiple
    if torch.are_deterministic_algorithms_enabled():  # a copy for each SM that shares a head
        fp32_dq *= math.ceil(torch.cuda.get_device_properties(q.device).multi_processor_count / (sequences * heads))
    row_sums = 4 * rows
    dk_and_dv_by_query_head = 2 * len(k) * heads * head_dim * k.itemsize if heads != k.shape[1] else 0
    return fp32_dq + row_sums + dk_and_dv_by_query_head


def _cudnn_workspace(q: Tensor, k: Tensor, v: Tensor) -> int:
    """The bytes of the intermediate tensors in cuDNN's backward graph, for which torch's MHA.cpp allocates."""
    batch, heads, tokens, head_dim = q.shape
    fp32_dq_and_row_sums = 4 * batch * heads * tokens * (head_dim + 1)
    dk_and_dv_by_query_head = (k.numel() + v.numel()) * k.itemsize * heads // k.shape[1] if heads != k.shape[1] else 0
    return fp32_dq_and_row_sums + dk_and_dv_by_query_head


def _check_inputs(kernel: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    require(q.dtype in (torch.float16, torch.bfloat16), f"{kernel} takes only fp16 and bf16, not {q.dtype}")
    require(q.dtype == k.dtype == v.dtype, f"{kernel}: q, k and v must have one dtype")
    require(q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1], f"{kernel}: q, k and v do not fit together")
    require(q.numel() and k.numel(), f"{kernel}: q and k must not be empty")
    require(q.shape[1] % k.shape[1] == 0, f"{kernel}: the KV heads must divide the query heads")
    for x in (q, k, v):
        require(x.shape[-1] % 8 == 0 and x.shape[-1] <= 256, f"{kernel}: head_dim must be a multiple of 8, up to 256")
        require(x.stride(-1) == 1, f"{kernel}: the last dimension must be contiguous")
        is_aligned = x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in _strides(x)[:-1])
        require(is_aligned, f"{kernel}: every vector must be aligned to 16 bytes")


def _check_flash(q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor | None, k_bounds: Tensor | None) -> None:
    if q_bounds is None or k_bounds is None:
        raise NotImplementedError("The simulator has only the variable-length form of flash attention.")
    require(q.ndim == k.ndim == v.ndim == 3, "flash attention: q, k and v must be [tokens, heads, head_dim]")
    _check_inputs("flash attention", q, k, v)
    require(k.shape == v.shape, "flash attention: v must have the head_dim of q and k")
    require(q_bounds.shape == k_bounds.shape, "flash attention: q and k must have equally many sequences")
    for bounds in (q_bounds, k_bounds):
        require(bounds.dtype == torch.int32 and bounds.is_contiguous(), "flash attention: cu_seqlens must be int32")


def _check_saved(
    kernel: str,
    dout: Tensor,
    out: Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    lse: Tensor,
    lse_shape: Sequence[int],
) -> None:
    require(dout.dtype == out.dtype == dtype, f"{kernel}: dout and out must have the dtype of q")
    require(dout.shape == out.shape == shape, f"{kernel}: dout and out must be {list(shape)}")
    is_as_written = lse.dtype == torch.float32 and lse.shape == lse_shape and lse.is_contiguous()
    require(is_as_written, f"{kernel} reads lse as a raw pointer, so it must be contiguous fp32 {list(lse_shape)}")


def _read_bounds(bounds: Tensor, tokens: int, longest: int) -> list[int]:
    values = bounds.tolist()
    require(values[0] == 0 and values[-1] == tokens, f"flash attention: cu_seqlens must run from 0 to {tokens}")
    fits = all(0 <= stop - start <= longest for start, stop in pairwise(values))
    require(fits, f"flash attention: cu_seqlens must rise, by at most the given maximum of {longest}")
    return values


def _flash_window(is_causal: bool, left: int | None, right: int | None, max_k: int) -> tuple[int | None, int | None]:
    """flash drops a side of `max_k` or more. If the other side stays, the dropped one is `max_k`, and not endless."""
    left, right = (None if side is None or not 0 <= side < max_k else side for side in (left, right))
    right = 0 if is_causal else right
    return left, max_k if right is None and left is not None else right


def _cudnn_problem(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> Problem:
    if bias is not None or dropout_p:
        raise NotImplementedError("The simulator's cuDNN attention has no bias and no dropout.")
    require(q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k), "cuDNN attention takes [batch, heads, tokens, dim]")
    _check_inputs("cuDNN attention", q, k, v)
    is_square = q.shape[2] == k.shape[2]
    require(is_square or not is_causal, "cuDNN attention aligns a causal mask at the top left, so it must be square")
    return Problem([0, q.shape[2]], [0, k.shape[2]], None, 0 if is_causal else None, _scale(scale, q))


def _strides(x: Tensor) -> list[int]:
    """With 0 for a dimension of one element, whose stride means nothing."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride())]


def _row_of(tensors: Sequence[Tensor], row: int) -> list[Tensor]:
    return [x[row].transpose(0, 1) for x in tensors]


def _scale(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _seed(rng_state: Tensor, dropout_p: float) -> int:
    return int(rng_state.view(torch.int64)[0]) if dropout_p else 0


def _count(kernel: str, problem: Problem, heads: int) -> None:
    if events.listeners:  # counting takes time, which a benchmark of the host should not pay
        events.record("attention", kernel, problem.pairs() * heads)
