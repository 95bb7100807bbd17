"""The CUDA adapters, run on the CPU against stand-ins that enforce what the real kernels demand."""

import warnings
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lit_cp.context import kernels
from lit_cp.kernels import choose, flash_attn, occupancy, rows
from lit_cp.kernels.base import Kind
from tests import ranks
from tests.context.sharded import attend, errors
from tests.oracle import Case


def strict_scores(q, k, v, bounds_q, bounds_k, max_q, max_k, scale, causal, left, right, softcap=0.0):
    """`[heads, q, k]` under flash attention's rules: bottom-right alignment, and windows that it may drop."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[2] == k.shape[2] == v.shape[2] and q.shape[2] % 8 == 0 and q.shape[1] % k.shape[1] == 0
    assert all(
        x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == x.storage_offset() % 8 == 0 for x in (q, k, v)
    )
    assert bounds_q.dtype == bounds_k.dtype == torch.int32 and (bounds_q[-1], bounds_k[-1]) == (len(q), len(k))
    assert 0 < bounds_q.diff().min() <= bounds_q.diff().max() <= max_q > 1
    assert 0 < bounds_k.diff().min() <= bounds_k.diff().max() <= max_k
    left, right = (
        max_k if side is None or side < 0 or side >= max_k else side for side in (left, 0 if causal else right)
    )
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(bounds_q.tolist()), pairwise(bounds_k.tolist()), strict=True):
        offset = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        visible[a:b, c:d] = (left == right == max_k) | ((offset >= -left) & (offset <= right))
    assert visible.any(1).all()
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    return (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -torch.inf)


def forward(q, k, v, *settings):
    scores = strict_scores(q, k, v, *settings)
    values = v.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype), scores.logsumexp(-1)


def backward(dout, q, k, v, out, lse, *settings):
    assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert dout.dtype == out.dtype == q.dtype and dout.shape == out.shape == q.shape
    scores, kv_heads = strict_scores(q, k, v, *settings), k.shape[1]
    scale, softcap = settings[4], settings[8] if len(settings) > 8 else 0.0
    dout, q, out = dout.float(), q.float(), out.float()
    k, v = (x.float().repeat_interleave(q.shape[1] // kv_heads, 1) for x in (k, v))
    weights = (scores - lse[..., None]).exp()
    dscores = weights * (torch.einsum("qhd,khd->hqk", dout, v) - (dout * out).sum(-1).T[..., None]) * scale
    if softcap:
        dscores *= 1 - (scores.nan_to_num(neginf=0) / softcap) ** 2
    dk, dv = (
        torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (kv_heads, -1)).sum(2)
        for pair in ((dscores, q), (weights, dout))
    )
    return tuple(x.bfloat16() for x in (torch.einsum("hqk,khd->qhd", dscores, k), dk, dv))


def aten_forward(q, k, v, *rest, scale, window_size_left=None, window_size_right=None):
    assert -1 not in (window_size_left, window_size_right) and rest[4] == 0
    return *forward(q, k, v, *rest[:4], scale, rest[5], window_size_left, window_size_right), *[torch.empty(0)] * 3


def aten_backward(*args, scale, window_size_left=None, window_size_right=None):
    assert args[12].dtype == torch.uint64 and args[12].shape == (2,)
    return backward(*args[:10], scale, args[11], window_size_left, window_size_right)


def one_segment(q, k, causal, scale):
    assert not causal or q.shape[2] == k.shape[2]  # cuDNN aligns the top left
    return *(torch.tensor([0, x.shape[2]]).int() for x in (q, k)), q.shape[2], k.shape[2], scale, causal, None, None


def cudnn_forward(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, debug=False, *, scale):
    assert bias is None and with_lse
    assert all(x.stride()[1:] == (x.shape[3], x.shape[1] * x.shape[3], 1) for x in (q, k, v))  # one graph a shape
    out, lse = forward(*(x[0].transpose(0, 1) for x in (q, k, v)), *one_segment(q, k, causal, scale))
    return out.transpose(0, 1)[None], lse[None, ..., None], None, None, 0, 0, None, None, None


def cudnn_backward(*args, scale):
    assert args[5].shape == (*args[1].shape[:3], 1) and args[0].stride() == args[4].stride()
    tensors = (x[0].transpose(0, 1) for x in args[:5])
    return tuple(
        x.transpose(0, 1)[None]
        for x in backward(*tensors, args[5][0, ..., 0], *one_segment(*args[1:3], args[14], scale))
    )


def flash_attn_package(version):
    """Takes exactly the keywords that this version's functions have and need."""
    common = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "softmax_scale", "causal"]
    common += ["window_size_left", "window_size_right", "softcap"]

    def fwd(q, k, v, **given):
        settings = [given.pop(name) for name in common]
        assert given.pop("sm_margin", 0) == 0 or version == 3
        assert given == {2: {"dropout_p": 0.0}, 3: {}, 4: {"return_lse": True}}[version]
        assert (-1 if version == 4 else None) not in settings[6:8]
        return *forward(q, k, v, *settings), None, None

    def bwd(dout, q, k, v, out, dq, dk, dv, **given):
        settings = [given.pop("is_causal" if (name, version) == ("causal", 3) else name) for name in common]
        lse = given.pop("lse" if version == 4 else "softmax_lse")
        assert given.pop("sm_margin", 0) == 0 or version == 3
        assert given == ({"dropout_p": 0.0, "alibi_slopes": None, "deterministic": False} if version == 2 else {})
        for target, gradient in zip((dq, dk, dv), backward(dout, q, k, v, out, lse, *settings)):
            target.copy_(gradient)

    names = {2: ("varlen_forward", "varlen_backward"), 3: ("forward", "backward"), 4: ("fwd", "bwd")}[version]
    return SimpleNamespace(**{f"_flash_attn_{name}": fn for name, fn in zip(names, (fwd, bwd))})


def check_adapter(name):
    cases = [
        Case([603]),
        Case([90, 1, 1, 37, 12], batch=2, sinks=True, options={"window": 9}),
        Case([100, 5], causal=False, dim=6, value_dim=10, options={"window": 20}),
        *[Case([40], options={"softcap": 2.0})] * name.startswith("flash-attn"),
    ]
    chosen = next(kernel for kernel in choose.KERNELS if kernel.name == name)
    able = [chosen, choose.KERNELS[4], choose.TILED] if name == "cudnn" else [chosen, choose.TILED]
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        warnings.catch_warnings(action="error"),  # so it passes its trial too
        mock.patch.object(kernels, "candidates", lambda name, kind: able),
        mock.patch.object(occupancy, "wave_rows", lambda device: 33),
        mock.patch.object(flash_attn, "_installed", lambda module: flash_attn_package(int(name[-1]))),
        mock.patch.object(
            type(chosen), "fused_backward", autospec=True, side_effect=type(chosen).fused_backward
        ) as used,
    ):
        library.impl("_flash_attention_forward", aten_forward, "CPU")
        library.impl("_flash_attention_backward", aten_backward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
        for case in cases:
            for ulysses_size in (1, 2, dist.get_world_size()):
                assert (
                    errors(attend(case, ulysses_size, torch.bfloat16, group={"kernel": name}), case.expected()).max()
                    < 0.02
                ), case
    assert used.called


@pytest.mark.parametrize("name", ["torch-flash", "cudnn", "flash-attn-2", "flash-attn-3", "flash-attn-4"])
def test_adapter_meets_its_kernels_demands_and_is_exact(name):
    ranks.run(4, check_adapter, name)


@pytest.mark.parametrize(
    ("capability", "installed", "options", "expected"),
    [
        ((9, 0), False, {}, ["cudnn", "torch-flash"]),
        ((9, 0), False, {"softcap": True}, ["flex"]),
        ((8, 9), False, {"head_dim": 256}, ["torch-flash", "flex"]),
        ((9, 0), True, {"head_dim": 512}, ["flex"]),
        ((9, 0), True, {"softcap": True}, ["flash-attn-3", "flash-attn-4", "flash-attn-2", "flex"]),
        ((10, 0), True, {"head_dim": 256}, ["flash-attn-4", "flash-attn-2", "torch-flash", "flex"]),
        ((8, 0), True, {}, ["flash-attn-2", "torch-flash"]),
        ((9, 0), True, {"dropout": True}, ["torch-flash"]),
    ],
)
def test_the_kernels_that_a_card_tries(monkeypatch, capability, installed, options, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(flash_attn.FlashAttnKernel, "_is_installed", lambda self: installed)
    monkeypatch.setattr(rows, "has_triton", lambda: True)
    kind = Kind(torch.device("cuda"), torch.bfloat16, 128, 128)._replace(**options)
    assert [kernel.name for kernel in choose.candidates("auto", kind)] == [*expected, "tiled"]
    assert choose.candidates("tiled", kind) == [choose.TILED]
    with pytest.raises(ValueError, match="Use 'auto' or one of"):
        choose.candidates("cpu", kind)


@pytest.mark.parametrize(
    ("capability", "installed", "options", "expected"),
    [
        ((9, 0), False, {}, "flash-attn-4"),
        ((10, 0), False, {"softcap": True}, "flash-attn-4"),
        ((9, 0), True, {}, None),
        ((8, 0), False, {}, None),
        ((9, 0), False, {"dropout": True}, None),
    ],
)
def test_a_package_is_advised_only_where_it_would_be_used(monkeypatch, capability, installed, options, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(flash_attn.FlashAttnKernel, "_is_installed", lambda self: installed)
    assert choose.faster_package(Kind(torch.device("cuda"), torch.bfloat16, 128, 128)._replace(**options)) == expected
