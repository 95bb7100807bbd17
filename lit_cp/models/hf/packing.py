"""Turn a padded or packed batch into one row of documents, shard it, and put results back in the batch's shape."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.context.group import ContextParallelGroup
from lit_cp.kernels.rows import upload
from lit_cp.transforms.outputs import IGNORED

# Without position_ids most families number every slot of a row. These count only tokens that are not padding.
POSITIONS_SKIP_PADDING = ("opt",)


class Packing:
    """One forward pass's batch. Building it is the only point at which that pass waits for the device.

    Padding is dropped, but for the slot before a left-padded row's first token: with the usual labels one device
    trains it to predict that token. It stays as a "blind" document whose attention output is zero, as under SDPA.

    Each rank may also run one "filler" token, which no attention sees. It gives a rank with no tokens something to
    reshape, and carries the batch's highest position to rotary embeddings that adapt to it.
    """

    def __init__(self, inputs: dict[str, Any], config: Any, group: ContextParallelGroup, flash_rules: bool) -> None:
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        self.shape, self.device = tuple(tokens.shape[:2]), tokens.device
        mask = self._on_host(inputs, "attention_mask")
        real = torch.ones(self.shape, dtype=torch.bool) if mask is None else mask.bool()
        if not real.any():
            raise ValueError("attention_mask is 0 everywhere: the batch holds no token.")
        positions = self._on_host(inputs, "position_ids")

        started = real.cumsum(1) > 0
        blind = ~started & F.pad(real[:, 1:], (0, 1))
        starts = started & ~F.pad(started[:, :-1], (1, 0)) | blind
        self.has_holes = bool(((real & ~F.pad(real[:, :-1], (1, 0))).sum(1) > 1).any())
        if inputs.get("cu_seq_lens_q") is not None:
            starts.view(-1)[inputs["cu_seq_lens_q"][:-1].cpu().long()] = True
        elif positions is not None:
            restarts = F.pad(positions.diff(dim=1) != 1, (1, 0))
            if mask is None or (flash_rules and real.all()):
                starts |= restarts
            elif (restarts & real & ~starts & (positions == 0)).any():
                warnings.warn(
                    "position_ids restart inside a row, but there is also an attention_mask, so, as in transformers, "
                    "the documents attend to each other. Leave attention_mask out to keep them apart.",
                    stacklevel=2,
                )
        if positions is None:
            skip_padding = config.model_type in POSITIONS_SKIP_PADDING
            positions = real.cumsum(1) * real - 1 if skip_padding else torch.arange(self.shape[1]).expand(self.shape)

        self.kept = real | blind
        slots = self.kept.flatten().nonzero()[:, 0]
        bounds = [*starts.flatten()[slots].nonzero()[:, 0].tolist(), len(slots)]
        self.layout = group.layout(len(slots), causal=True, cu_seqlens=bounds)
        mine = slots[self.layout.positions]
        self.tokens = len(mine)
        adaptive = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
        self.fillers = int(adaptive or self.tokens == 0)

        self._mine_on_host = mine
        self._inputs = self._to_device(torch.cat([mine, slots[: self.fillers]]))
        self._slots = None if len(slots) == real.numel() else self._to_device(slots)
        self.sighted = self._to_device(~blind.flatten()[mine]) if blind.any() else None
        highest = positions.max().expand(self.fillers) if adaptive else positions.flatten()[slots[: self.fillers]]
        self.position_ids = self._to_device(torch.cat([positions.flatten()[mine], highest])[None])

    def shard(self, x: Tensor) -> Tensor:
        """`[batch, width, ...]` to `[1, tokens + fillers, ...]`."""
        return x.flatten(0, 1).index_select(0, self._inputs)[None]

    def gather(self, x: Tensor, zero_is_exact: bool = False) -> Tensor:
        """`[tokens, ...]`, with or without fillers, to `[batch, width, ...]`, which holds zeros for padding."""
        whole = self.layout.gather(x[: self.tokens], dim=0)
        if self._slots is not None:
            whole = whole.new_zeros(self.kept.numel(), *x.shape[1:]).index_copy(0, self._slots, whole)
            if whole.requires_grad and not zero_is_exact:
                whole.register_hook(self._refuse_gradient_at_padding)
        return whole.unflatten(0, self.shape)

    def _refuse_gradient_at_padding(self, grad: Tensor) -> None:
        if grad[self._to_device(~self.kept.flatten())].nan_to_num_(0, 0, 0).any():
            raise ValueError(
                "The loss reads logits or hidden states at padded positions, which are not computed and hold zeros. "
                "Leave out the positions where attention_mask is 0."
            )

    def labelled(self, targets: Tensor, vocabulary: int | None = None) -> tuple[Tensor, Tensor, int]:
        """This rank's rows that have a target, those targets, and how many the whole batch has."""
        if tuple(targets.shape) != self.shape:
            raise ValueError(f"labels must have the input's shape, {self.shape}, not {tuple(targets.shape)}.")
        targets = targets.cpu()
        wanted = targets != IGNORED
        if (wanted & ~self.kept).any():
            raise ValueError(
                "Some labels would be predicted from padding, which is dropped. Set labels to -100 wherever "
                "attention_mask is 0, and for the first token after padding in the middle of a row."
            )
        if vocabulary is not None and len(wrong := targets[wanted & ((targets < 0) | (targets >= vocabulary))]):
            raise ValueError(
                f"A label is {int(wrong[0])}, but the model has {vocabulary:,} tokens. Use -100 where there is nothing "
                "to learn, and resize_token_embeddings for tokens that were added."
            )
        mine = targets.flatten()[self._mine_on_host]
        rows = (mine != IGNORED).nonzero()[:, 0]
        return self._to_device(rows), self._to_device(mine[rows]), int(wanted.sum())

    def _to_device(self, x: Tensor) -> Tensor:
        return upload(x, self.device)

    def _on_host(self, inputs: dict[str, Any], name: str) -> Tensor | None:
        x = inputs.get(name)
        if x is None:
            return None
        if not isinstance(x, Tensor) or tuple(x.shape) not in (self.shape, (1, self.shape[1])):
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"{name} must be [batch, tokens], {self.shape}, but is {found}. A custom mask cannot be sharded: mark "
                "padding in a 2-D attention_mask, or packed documents by restarting position_ids."
            )
        return x.cpu().expand(self.shape)
