"""An installed GPU kernel of a hybrid never sees CPU tensors, and still gets all others."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from lit_cp.compat.transformers_compat import reference_of
from lit_cp.models.hf.ssm_patches import keep_cpu_tensors_from_kernels
from lit_cp.models.hf.verify import Verification, verify_model
from scripts.census_families import build


def gpu_kernel(*args, **kwargs):
    raise RuntimeError("the kernel was called")


def with_kernels(file, names):
    """As if a package with these kernels had been installed when the modeling file was imported.

    transformers does not know this package's devices. In release 5.17 it knows those of none.
    """
    decorate = use_kernel_func_from_hub_with_fallback("kernel", "gpu_package")
    functions = {name: getattr(file, name) for name in names}
    originals = {name: getattr(f, "args", [f])[0] for name, f in functions.items()}  # a sharded model may wrap them
    with mock.patch.dict(sys.modules, gpu_package=SimpleNamespace(kernel=gpu_kernel)):
        return mock.patch.multiple(file, **{name: decorate(reference_of(f)) for name, f in originals.items()})


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("qwen3_5", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule"]),
        ("mamba2", ["causal_conv1d_fn", "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"]),
        ("mamba", ["causal_conv1d_fn", "mamba_selective_scan", "mamba_inner_fn"]),  # runs on gathered documents
    ],
)
def test_the_model_check_passes_a_hybrid_whose_kernels_are_installed(family, names):
    model = build(family)
    with with_kernels(sys.modules[type(model).__module__], names):
        with pytest.raises(RuntimeError, match="the kernel was called"):
            model(torch.ones(1, 5, dtype=torch.long), use_cache=False)
        assert verify_model(model) == Verification()


def test_tensors_on_another_device_still_reach_the_kernel():
    with with_kernels(modeling_qwen3_5, ["causal_conv1d_fn"]):
        keep_cpu_tensors_from_kernels(build("qwen3_5"))
        x, weight = torch.ones(1, 1, 3), torch.ones(1, 2)
        assert modeling_qwen3_5.causal_conv1d_fn(x, weight).tolist() == [[[1, 2, 2]]]
        with pytest.raises(RuntimeError, match="the kernel was called"):
            modeling_qwen3_5.causal_conv1d_fn(x.to("meta"), weight.to("meta"))
