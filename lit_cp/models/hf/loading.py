"""Fill a sharded model that was built on the meta device. Each rank reads only its own slices of the files."""

import copy
import re
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig, PreTrainedModel, _get_resolved_checkpoint_files

from lit_cp.transforms.fsdp import local_part


def initialise_meta_buffers(model: Any) -> None:
    """Compute buffers such as RoPE's frequencies, which no checkpoint holds. Parameters are left alone."""

    def visit(module: Any, owner: Any) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        if names := [name for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta]:
            for name in names:
                module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
            with torch.no_grad():
                owner._init_weights(_with_meta_parameters(module))
        for child in module.children():
            visit(child, owner)

    visit(model, model)


def _with_meta_parameters(module: Any) -> Any:
    """A copy that shares the module's own buffers, and whose parameters ignore what is written to them."""
    view = object.__new__(type(module))
    view.__dict__.update(module.__dict__)
    view._parameters = {
        name: p if p is None else nn.Parameter(p.to("meta"), False) for name, p in module._parameters.items()
    }
    view._modules = {name: child and _with_meta_parameters(child) for name, child in module._modules.items()}
    return view


def load_shards(model: Any, wanted: set[str]) -> None:
    """Read the parameters named in `wanted`, and all stored buffers, from the files at `model.name_or_path`.

    transformers' loader knows each family's renamed and fused keys, and slices for DTensors, but it replaces
    parameters. So it fills a plain twin, from which the values are copied.
    """
    files, _ = _get_resolved_checkpoint_files(model.name_or_path, None, None, None, None, False)
    kind: Any = next(kind for kind in type(model).__mro__ if not hasattr(kind, "unshard"))
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        twin = kind(config)
    stored = twin.state_dict()
    tensors = [(n, x) for n, x in model.named_parameters(remove_duplicate=False) if n in wanted]
    tensors += [(n, x) for n, x in model.named_buffers(remove_duplicate=False) if _without_peft(n) in stored]
    for name, x in tensors:
        if isinstance(x, nn.Parameter) and _without_peft(name) in stored:
            owner, _, leaf = _without_peft(name).rpartition(".")
            setattr(twin.get_submodule(owner), leaf, nn.Parameter(x.detach(), requires_grad=False))

    loading = LoadStateDictConfig(
        weight_mapping=get_model_conversion_mapping(twin), dtype=next(model.parameters()).dtype
    )
    report, _ = kind._load_pretrained_model(twin, None, files, loading)
    failed = set(report.missing_keys) | {name for name, *_ in report.mismatched_keys}
    values, filled = twin.state_dict(), set()
    for name, x in tensors:
        if _without_peft(name) in values and _without_peft(name) not in failed:
            local_part(x).copy_(local_part(values[_without_peft(name)]))
            filled.add(x)
    if missing := [name for name, x in tensors if x not in filled and isinstance(x, nn.Parameter)]:
        raise ValueError(
            f"{model.name_or_path} has no weights of the right shape for {missing[:5]}, and the model was built on the "
            "meta device. Give those parameters real values first, or build the model with from_pretrained."
        )


def _without_peft(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)
