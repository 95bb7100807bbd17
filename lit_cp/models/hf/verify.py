"""The model check: prove an anatomy on a stand-in, whole against sharded, forward and backward, on a short probe.

The shards run the real wrappers, with tiles, recomputation and the fused loss. A claim that fails is given up, and
the model is refused only if it is still not exact without any.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, get_args

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_cp.compat.transformers_compat import uses_attention_interface
from lit_cp.context.group import ContextParallelGroup
from lit_cp.distributed.rank_sync import brief
from lit_cp.kernels.precision import full_precision
from lit_cp.models.hf.describe import describe
from lit_cp.models.hf.errors import UnsupportedModelError
from lit_cp.models.hf.probe_model import VOCABULARY, quietly, stand_in, structure
from lit_cp.models.hf.shard import shard_model
from lit_cp.models.hf.thread_group import ThreadGroup, attend_gathered, on_threads
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.fusion import Fusion
from lit_cp.parallel.layers import Setting
from lit_cp.parallel.model_spec import Optimisation
from lit_cp.parallel.options import Options
from lit_cp.parallel.outputs import IGNORED

__all__ = [
    "Verification",
    "brief",
    "find_fault",
    "find_fusion_fault",
    "probe_batch",
    "refusal",
    "relative_error",
    "verify_model",
]

TOLERANCE = 2e-4  # relative; fp32 rounding stays near 1e-6, and a layer that mixes tokens is above 1e-2
GRADIENT_TOLERANCE = 1e-3  # both give way in a model that is seen to magnify rounding beyond them
_TILE = 9  # so that each shard of the probe has two
_LARGEST_TRAINED = 2**21  # a larger parameter gets no gradient, which would take memory; those before it still do

# What a short probe in evaluation mode cannot see.
DENIED_SETTINGS = {
    "layerdrop": "with layerdrop, ranks would skip different layers; set it to 0",
    "decoder_layerdrop": "with decoder_layerdrop, ranks would skip different layers; set it to 0",
}

Observed = dict[str, Tensor]


@dataclass(frozen=True)
class Verification:
    fault: str | None = None  # why the model is not exact under context parallelism
    rejected: tuple[tuple[Optimisation, str], ...] = ()  # the claims that it is exact without, and what each did


def find_fault(model: PreTrainedModel) -> str | None:
    """Why `model` is not exact under context parallelism, or None if it is."""
    return verify_model(model).fault


def is_suspect(model: PreTrainedModel) -> bool:
    """Whether its structure alone suggests a fault. That takes no time, and proves nothing either way."""
    return bool(_denied(model) or _likely_cause(model))


@full_precision()
def verify_model(model: PreTrainedModel, recomputes: bool = True) -> Verification:
    if denied := _denied(model):
        return Verification(denied)
    with quietly():
        try:
            copy = trainable(stand_in(model))
            batch = probe_batch(copy)
            expected = observe(structure(copy), batch)
        except Exception as error:
            return Verification(f"the probe could not run it on one device ({brief(error)})")
        fault_without = partial(
            _fault, copy, batch, expected, Options(tile_size=_TILE, activation_checkpointing=recomputes)
        )
        optimisations: tuple[Optimisation, ...] = get_args(Optimisation)
        if fault_without(()) is None:
            return Verification()
        if fault := fault_without(
            optimisations
        ):  # gathering a mixer may fail in a way of its own, which hides the cause
            return Verification(fault_without(("fused head", "tiles")) if describe(copy).is_hybrid else fault)
        faults = {
            optimisation: fault_without(tuple(other for other in optimisations if other != optimisation))
            for optimisation in optimisations
        }
        rejected = tuple((optimisation, fault) for optimisation, fault in faults.items() if fault)
        return Verification(
            rejected=rejected or tuple((optimisation, "the claims fail together") for optimisation in optimisations)
        )


def find_fusion_fault(model: PreTrainedModel) -> str | None:
    """Why a stand-in's layers do not compile to the same result on this machine's CPU, or None if they do."""
    fusion = Fusion(lambda value: [value], lambda message: None)
    with quietly():
        copy = trainable(stand_in(model))
        setting = Setting(Options(), torch.device("cpu"), fusion=fusion)
        shard_model(describe(copy).without(["fused head"]), ContextParallelGroup.alone(), FsdpRoot(), setting)
        observe(copy, probe_batch(copy))
    return fusion.fault


def refusal(model: PreTrainedModel, fault: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} (model type {model.config.model_type!r}) cannot be sharded exactly: {fault}. Train it "
        "with another strategy or, if you know that it is exact, pass check_model=False."
    )


def probe_batch(model: PreTrainedModel) -> dict[str, Any]:
    """Rows with left and right padding. There are three, so that one is cut even if the model ignores its mask.

    The long one is cut into three runs. A gathered mixer may ignore padding, so its model gets none on the left.
    """
    vocabulary = min(VOCABULARY, getattr(model.config.get_text_config(), "vocab_size", VOCABULARY))
    ids = torch.randint(min(3, vocabulary - 1), vocabulary, (3, 20), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, 6:] = mask[2, 3:] = 0
    mask[0, :2] = any(mixer.kind == "unknown" for mixer in describe(model).mixers)
    batch = {"input_ids": ids, "attention_mask": mask, "use_cache": False, "return_dict": True}
    if model.get_output_embeddings() is not None:
        batch["labels"] = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), IGNORED)
    return batch


def _denied(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if denied := [reason for name, reason in DENIED_SETTINGS.items() if getattr(config, name, 0)]:
        return denied[0]
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(model, "peft_config", {}).values()):
        return "activated LoRA picks its tokens by their index in the row"
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model, and only single stacks are sharded"
    return None


def trainable(model: PreTrainedModel) -> PreTrainedModel:
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.numel() <= _LARGEST_TRAINED)
    return model


def observe(model: PreTrainedModel, batch: dict[str, Any]) -> Observed:
    real = batch["attention_mask"].bool()
    with torch.enable_grad():
        if "labels" in batch:
            output = model(**batch)
            loss, found = output.loss, {"logits": output.logits[real], "loss": output.loss}
        else:  # any other head reads gathered hidden states, and needs no check
            output = model.base_model(**batch)
            found = {"hidden states": output.last_hidden_state[real]}
            if getattr(output, "pooler_output", None) is not None:
                found["pooled output"] = output.pooler_output[1:]
            loss = torch.stack([x.sin().mean() for x in found.values()]).sum()
    trained = {f"gradient of {name}": p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(loss, [*trained.values()], materialize_grads=True) if loss.requires_grad else ()
    return {name: x.detach() for name, x in found.items()} | dict(zip(trained, gradients))


def _fault(
    model: PreTrainedModel,
    batch: dict[str, Any],
    expected: Observed,
    options: Options,
    given_up: tuple[Optimisation, ...],
) -> str | None:
    def shard(own: PreTrainedModel, group: ThreadGroup) -> None:
        setting = Setting(options, torch.device("cpu"), tries_loss=False)
        shard_model(describe(own).without(given_up), group, FsdpRoot(), setting, attend=attend_gathered)

    return fault_on_threads(model, batch, expected, shard)


def fault_on_threads(
    model: PreTrainedModel, batch: dict[str, Any], expected: Observed, shard: Callable[[Any, ThreadGroup], None]
) -> str | None:
    """How a copy for each thread, changed by `shard`, differs from what is expected, if it does."""

    def prepare(group: ThreadGroup) -> Callable[[], Observed]:
        shard(own := structure(model), group)  # some adapters change their module while they run
        return partial(observe, own, batch)

    try:
        shards = on_threads(prepare)
    except UnsupportedModelError as error:
        return _likely_cause(model) or str(error)
    except Exception as error:
        return _likely_cause(model) or f"it fails when sharded ({brief(error)})"
    gradients = [name for name in expected if name.startswith("gradient")]
    floor = 1e-2 * max(
        (float(expected[name].abs().max()) for name in gradients), default=0
    )  # some are 0 but for rounding
    jittered = cache(lambda: observe(_with_rounded_embeddings(model), batch))

    def rounding(names: list[str], floor: float) -> float:
        return max(relative_error(jittered()[name], expected[name], floor) for name in names)

    for name, whole in expected.items():
        if name in gradients:  # ranks average them
            size = relative_error(torch.stack([shard[name] for shard in shards]).mean(0), whole, floor)
            is_exact = size <= GRADIENT_TOLERANCE or size <= rounding(gradients, floor)
        else:
            size = max(relative_error(shard[name], whole) for shard in shards)
            is_exact = size <= TOLERANCE or size <= rounding([name], 0)
        if not is_exact:
            cause = _likely_cause(model) or "something other than attention depends on other tokens, or on their index"
            return f"{cause}; sharding changed its {name} by {size:.1e} on the probe"
    return None


def _with_rounded_embeddings(model: PreTrainedModel) -> PreTrainedModel:
    """A copy whose embeddings are off by as much as a layer's rounding, which shows what rounding alone explains."""
    own, generator = structure(model), torch.Generator().manual_seed(0)
    own.get_input_embeddings().register_forward_hook(
        lambda module, args, out: out * (1 + 1e-6 * torch.randn(out.shape, generator=generator))
    )
    return own


def _likely_cause(model: PreTrainedModel) -> str | None:
    if getattr(model.config, "alibi", any("alibi" in name for name in dir(type(model.base_model)))):
        return "it adds an ALiBi bias to attention"
    if not uses_attention_interface(model) and not describe(model).is_hybrid:
        return "its attention does not go through transformers' attention interface"
    return None


def relative_error(found: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    if found.shape != expected.shape:
        return torch.inf
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=floor))
