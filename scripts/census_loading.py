"""The census's loading part: from saved files to shards, and on to an export, against `from_pretrained`."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from census_families import build
from lightning import Fabric
from torch import Tensor, nn

import lit_cp
from lit_cp.comm.agreement import failing_together, gather_objects
from lit_cp.finetune.export import export
from lit_cp.finetune.pretrained import build_model, byte_tokenizer, load_config
from lit_cp.models.hf.check import brief
from lit_cp.models.shards import tensors_of, whole

AUTO = transformers.AutoModelForCausalLM


def launch_fabric(extra: Mapping[str, Any]) -> Fabric:
    """On ranks that have already met. The model check is off, so that families which it refuses are read too."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    strategy = lit_cp.FabricContextParallelStrategy(**{"check_model": False, **extra})
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
    fabric.launch()
    return fabric


def loading_verdict(family: str, folder: Path, fabric: Fabric) -> str:
    """Rank 0 saves and compares. The family's files stay in `folder`, for the next number of ranks."""
    saved, checkpoint, out = folder / family, folder / "census.ckpt", folder / "exported"
    expected, fault = {}, None
    if fabric.is_global_zero:
        for path in (checkpoint, out):
            shutil.rmtree(path, ignore_errors=True)
        try:
            if not saved.exists():
                save(family, saved)
            expected = pretrained(saved)
        except Exception as error:  # in transformers alone
            fault = f"not built: {brief(error)}"
    if fault := gather_objects(fault, dist.group.WORLD)[0]:
        return fault

    with failing_together(dist.group.WORLD, "building the model"):
        model = build_model(str(saved), load_config(str(saved)), None, False, in_shards=True)
    kind = type(model)  # before FSDP changes it
    state = {"model": fabric.setup_module(model)}
    loaded = values(model)
    fabric.save(checkpoint, state)
    if not fabric.is_global_zero:
        return "equal"
    if wrong := differences(loaded, expected):
        return f"SILENTLY WRONG: {len(wrong)} tensors as loaded, such as {wrong[0]}"
    export(checkpoint, out)
    by_auto = type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING  # which a composite's text part may not be
    if wrong := differences(pretrained(out, AUTO if by_auto else kind), expected):
        return f"SILENTLY WRONG: {len(wrong)} tensors as exported, such as {wrong[0]}"
    return "equal" if by_auto else "equal, but the export needs its own class"


def save(family: str, folder: Path) -> None:
    """As a composite model where the published files are one, and transformers can read its text part."""
    model = build(family)
    if type(model.config) is not transformers.CONFIG_MAPPING[family]:
        try:
            write(build(family, transformers.AutoModelForImageTextToText), folder)
            pretrained(folder)
            return
        except Exception as error:
            print(f"{family} is saved as its text model alone: {brief(error)}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
    write(model, folder)


def write(model: transformers.PreTrainedModel, folder: Path) -> None:
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():  # so that a default cannot pass for what was saved
            buffer.add_(torch.rand_like(buffer))
    model.save_pretrained(folder, max_shard_size="1MB")
    byte_tokenizer().save_pretrained(folder)


def pretrained(folder: Path, kind: type = AUTO) -> dict[str, Tensor]:
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"from_pretrained finds no {min(report['missing_keys'])}")
    return values(model)


def values(model: nn.Module) -> dict[str, Tensor]:
    """Buffers that are never saved, such as RoPE's frequencies, are among them."""
    return {name: whole(x) for name, x in tensors_of(model).items()}


def differences(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    unmatched = sorted(found.keys() ^ expected.keys())
    return unmatched or [name for name, x in expected.items() if not torch.equal(found[name], x)]
