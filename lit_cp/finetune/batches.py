"""What a model is called with, from a batch of packed documents that may hold images."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.finetune.pretrained import has_tower


def model_inputs(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
    """All but the labels."""
    inputs = {name: x for name, x in batch.items() if name not in ("labels", "rejected")}
    if any(name.startswith("pixel_values") for name in inputs):
        if not has_tower(model):
            raise ValueError(
                "The batch has images, and the model has no tower to read them. Name a vision-language model, and "
                "give its TextData to the Trainer as its datamodule, or set with_tower."
            )
        owner = next((part for part in model.modules() if hasattr(type(part), "get_rope_index")), None)
        if owner is not None and "position_ids" in inputs and inputs["position_ids"].ndim == 2:
            inputs["position_ids"] = _with_rotary_rows(owner, inputs)
    return inputs | {"use_cache": False}


def _with_rotary_rows(owner: Any, inputs: dict[str, Tensor]) -> Tensor:
    """`[4, batch, tokens]`: the text's positions, then the model's own three rows, restarted at each document."""
    wanted = inspect.signature(owner.get_rope_index).parameters
    rotary, text = owner.get_rope_index(**{k: x for k, x in inputs.items() if k in wanted})[0], inputs["position_ids"]
    starts = torch.arange(text.shape[1], device=text.device) - text  # of each token's document
    return torch.cat([text[None], rotary - rotary.gather(2, starts.clamp(min=0).expand_as(rotary))])
