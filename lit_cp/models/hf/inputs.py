"""A backbone's inputs: which of them can be sharded, and each one's shard.

An input is sharded only if it is known to hold one entry a token. Any other tensor is refused, since passing it on
whole beside sharded tokens could give a wrong result without an error.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_cp.compat.torch_compat import tree_leaves
from lit_cp.models.hf.errors import CacheError, UnshardableCallError
from lit_cp.models.hf.masks import Rule
from lit_cp.models.hf.packing import CONSUMED, Numbering, Packing
from lit_cp.parallel.modules import has_foreign_hooks, without_foreign_hooks, wrapped

Inputs = dict[str, Any]

_TEXT = {"input_ids", "inputs_embeds"}
_PER_TOKEN = _TEXT | {"token_type_ids", "mm_token_type_ids", "per_layer_inputs", "visual_pos_masks"}
_DEEPSTACK = "deepstack_visual_embeds"  # for each of the first layers, a row for each token of an image


def refuse_unshardable(inputs: Inputs, config: PreTrainedConfig) -> None:
    """Raise for a KV cache, for attention weights, or unless there is just one of ids and embeddings."""
    if any(inputs.get(key) is not None for key in ("cache", "past_key_values", "cache_params")):
        raise CacheError(
            f"A sharded {config.model_type} model cannot train with a KV cache, as prefix tuning does. With gradients "
            "off, as in generate(), it runs whole and takes one."
        )
    if inputs.get("output_attentions") or config.output_attentions:
        raise UnshardableCallError("Attention weights are never formed under lit_cp. Leave out output_attentions.")
    if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")


def goes_beyond_text(inputs: Inputs) -> bool:
    """Say whether there is a tensor input beside the text's, such as pixels."""
    return bool(_with_tensors(inputs) - _TEXT - CONSUMED)


def _with_tensors(inputs: Inputs) -> set[str]:
    return {name for name, value in inputs.items() if any(isinstance(x, Tensor) for x in tree_leaves(value))}


def with_documents(inputs: Inputs, given: Mapping[str, Any]) -> Inputs:
    """Restore the inputs that say where packed documents start. A head with no use for them, as RWKV's, drops them."""
    return inputs | {name: given.get(name) for name in ("position_ids", "cu_seq_lens_q") if inputs.get(name) is None}


def take_rules(inputs: Inputs) -> Rule | Mapping[str, Rule | None] | None:
    """Return the mask rules that a model made for its decoder, if any: one, or one for each type of layer.

    In `inputs`, the padding mask that they were made from takes their place.
    """
    given = inputs.get("attention_mask")
    found = [x for x in (given.values() if isinstance(given, Mapping) else [given]) if isinstance(x, Rule)]
    if not found:
        return None
    inputs["attention_mask"] = found[0].padding
    return given if isinstance(given, Rule) else {name: x if isinstance(x, Rule) else None for name, x in given.items()}  # type: ignore[union-attr]


def sharded(inputs: Inputs, packing: Packing, config: PreTrainedConfig) -> Inputs:
    """Return the inputs for this rank's tokens, each as `[1, rows, ...]`."""
    if unknown := sorted(_with_tensors(inputs) - _PER_TOKEN - CONSUMED - {_DEEPSTACK}):
        raise UnshardableCallError(
            f"lit_cp cannot shard the {config.model_type} model's input {unknown}. Remove it from the call."
        )
    local = {
        name: packing.shard(x.expand(*packing.shape, *x.shape[2:])) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
        if name not in CONSUMED
    }
    if inputs.get(_DEEPSTACK) is not None:
        # For each token of an image, its row in the deepstack features.
        rows = inputs["visual_pos_masks"].flatten().cumsum(0).view(packing.shape) - 1
        mine = packing.shard(rows)[local["visual_pos_masks"]]
        levels = (
            inputs[_DEEPSTACK]
            if packing.sequence_group is None
            else map(packing.sequence_group.spread, inputs[_DEEPSTACK])
        )
        local[_DEEPSTACK] = [level.index_select(0, mine) for level in levels]
    # With a mask, transformers does not take the jumps in a shard's positions for packed documents.
    mask = torch.ones(1, packing.rows, dtype=torch.bool, device=packing.device)
    return local | {
        "attention_mask": mask,
        "position_ids": packing.position_ids,  # not split by sequence parallelism: only mixers read them
        "use_cache": False,
        "return_dict": True,
    }


def refuse_holes(packing: Packing) -> None:
    """Raise for padding in the middle of a row, which is dropped here but passes through a scan on one device."""
    if packing.has_holes:
        raise ValueError(
            "A scan or a convolution cannot span padding in the middle of a row. Pad on the left or right only."
        )


def numbering_of(model: PreTrainedModel) -> Numbering:
    """Return the function that gives the family's default position ids.

    Most families number every slot of a row. OPT, and RoBERTa and its kin, skip padding.
    """
    tables = (getattr(part, "position_embeddings", None) for part in model.modules())
    padding = next((table.padding_idx for table in tables if isinstance(table, nn.Embedding)), None)

    def numbers(ids: Tensor | None, real: Tensor) -> Tensor:
        if model.config.get_text_config().model_type == "opt":
            return real.cumsum(1) * real - 1
        if padding is None:
            return torch.arange(real.shape[1]).expand(real.shape)
        counted = torch.ones_like(real) if ids is None else ids.cpu() != padding
        return counted.cumsum(1) * counted + padding

    return numbers


@contextmanager
def hooks_on_whole_rows(model: PreTrainedModel, ids: Tensor | None, packing: Packing) -> Iterator[None]:
    """Let a user's hook on the embeddings see the batch as on one device. NEFTune's scales noise by the row length.

    The whole batch is embedded here, with the hooks. Inside the context, the module returns this rank's shard of that.
    """
    embed = model.get_input_embeddings()
    holder = nn.ModuleList([embed])  # the functions below look only at a module's parts
    if ids is None or not has_foreign_hooks(holder):
        yield
        return
    mine = packing.shard(embed(ids))

    def embedded(forward: Any, given: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return mine if given.shape == mine.shape[:2] else forward(given, *args, **kwargs)

    with without_foreign_hooks(holder), wrapped({embed: embedded}):
        yield
