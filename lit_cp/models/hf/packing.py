"""Turn a padded or packed batch into one row of documents, shard it, and put results back in the batch's shape.

Padding would waste work and unbalance the ranks, so a batch is unpadded and flattened, as for flash-attention's varlen
kernels: each row, or each packed document, becomes one document of a layout. A "slot" is an index into the flattened
`[batch, width]`. All ranks compute the packing on the host from the same batch, so they agree on it without a message.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from lit_cp.context.group import ContextParallelGroup
from lit_cp.context.layout import Layout
from lit_cp.distributed.sequence_collectives import SequenceGroup
from lit_cp.kernels.rows import upload
from lit_cp.models.hf.errors import UnshardableCallError, UnsupportedModelError
from lit_cp.models.hf.masks import Rule
from lit_cp.parallel.outputs import IGNORED
from lit_cp.plan.mask import Mask

# Inputs that a backbone on a shard is not given as they are.
CONSUMED = {"attention_mask", "position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"}
CONSUMED |= {"seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "logits_to_keep"}

# Inputs that the host reads. One transfer of them all is the only point at which a forward pass waits for the device.
READ = ("input_ids", "attention_mask", "position_ids", "cu_seq_lens_q")

Numbering = Callable[[Tensor | None, Tensor], Tensor]  # a family's default positions, from input_ids and the mask


class Packing:
    """How one forward pass's batch is packed and sharded.

    A decoder's padding is dropped, but for the slot before a left-padded row's first token: with the usual labels one
    device trains it to predict that token. It stays as a document that has no keys, whose attention output is zero, as
    under SDPA. An encoder's padding stays, since heads read it: it is left out only as a key.

    Each rank may also run "filler" tokens, which no mixer mixes in. One gives a rank with too few tokens something to
    reshape, and carries the batch's highest position to rotary embeddings that adapt to it. Under sequence parallelism
    there are enough to give the tensor ranks equal parts.

    Args:
        inputs: the backbone's, with those in `READ` on the host.
        device: the model's.
        flash_rules: the model was set to flash-attention, which keeps documents apart under a mask of all ones too.
        sequence_group: the tensor ranks, under sequence parallelism.

    Attributes:
        shape: `[batch, width]`.
        kept: in that shape, on the host, the slots that are in the layout.
        tokens, fillers: how many of each this context rank has. Mixers are given both.
        rows: how many the rest of the backbone is given: their sum, or this tensor rank's part of it.
        columns: the index of each token and filler in its row of the batch.
        has_keys: for each token, whether attention gives it an output; None if all in the batch get one.
        has_holes: whether a decoder's row has padding between its tokens.
    """

    def __init__(
        self,
        inputs: dict[str, Any],
        device: torch.device,
        config: PreTrainedConfig,
        group: ContextParallelGroup,
        flash_rules: bool,
        numbering: Numbering,
        causal: bool,
        sequence_group: SequenceGroup | None = None,
    ) -> None:
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        self.shape = tuple(tokens.shape[:2])
        self.device = device
        mask = self._on_host(inputs.get("attention_mask"), "attention_mask")
        real = torch.ones(self.shape, dtype=torch.bool) if mask is None else mask.bool()
        if not real.any():
            raise ValueError("attention_mask is 0 everywhere: the batch holds no token.")
        rotary, positions = self._positions(inputs.get("position_ids"))

        # Find where documents start. All of these masks are `[batch, width]`.
        started = real.cumsum(1) > 0 if causal else torch.ones_like(real)
        keyless = ~started & F.pad(real[:, 1:], (0, 1))  # the last slot of left padding
        starts = started & ~F.pad(started[:, :-1], (1, 0)) | keyless
        self.has_holes = causal and bool(((real & ~F.pad(real[:, :-1], (1, 0))).sum(1) > 1).any())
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

        # An encoder's padding is no key. A document of nothing but padding keeps its keys, and its output is zeroed.
        self._keys = None
        if not causal and not real.all():
            documents = starts.flatten().cumsum(0).view(self.shape)
            keyless = ~torch.isin(documents, documents[real])
            self._keys = [range(*run) for run in _runs((real | keyless).flatten().long() - 1)]

        # Lay the kept slots out over the context ranks, and then split this rank's over the tensor ranks.
        self.kept = real | keyless if causal else started
        slots = self._kept_slots = self.kept.flatten().nonzero()[:, 0]
        bounds = [*starts.flatten()[slots].nonzero()[:, 0].tolist(), len(slots)]
        self.layout = group.lay_out(len(slots), causal, bounds)
        mine = slots[self.layout.positions]
        self.tokens = len(mine)
        adaptive = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
        self.fillers = int(adaptive or self.tokens == 0 or (self.tokens == 1 and keyless.any()))
        self.sequence_group = sequence_group
        parts, part = (1, 0) if sequence_group is None else (sequence_group.size, sequence_group.rank)
        self.fillers += -(self.tokens + self.fillers) % parts
        self.rows = (self.tokens + self.fillers) // parts
        self._mine_on_host = mine[part * self.rows : (part + 1) * self.rows]

        taken = torch.cat([mine, slots[:1].expand(self.fillers)])  # a filler repeats the batch's first token
        self._inputs = self._to_device(taken)
        self.columns = self._to_device(taken % self.shape[1])
        self._slots = None if len(slots) == real.numel() else self._to_device(slots)
        self.has_keys = self._to_device(~keyless.flatten()[mine]) if keyless.any() else None
        rotary = numbering(inputs.get("input_ids"), real) if rotary is None else rotary
        local = rotary.flatten(-2)[..., None, taken]
        if adaptive:
            local[..., -1] = rotary.max()  # the last is a filler
        self.position_ids = self._to_device(local)

    def under(self, rule: Rule) -> tuple[Layout, int | None]:
        """Return the layout and the window with which attention follows `rule`."""
        if self.has_holes and (rule.window or rule.chunk):
            raise ValueError(
                "A sliding window cannot span padding in the middle of a row. Pad on the left or right only."
            )
        if rule.causal == self.layout.causal and rule.chunk is None and rule.blocks is None and self._keys is None:
            return self.layout, rule.window
        blocks = [] if rule.blocks is None else self._blocks(rule.blocks)
        mask = Mask.of(self.layout.bounds, rule.causal, rule.chunk, blocks)
        mask = mask if self._keys is None else mask.with_keys(self._keys)
        if blocks and rule.window is not None:
            return self.layout.masked(mask.reaching(rule.window, rule.window_cuts_blocks)), None
        return self.layout.masked(mask, is_implied=rule.blocks is None), rule.window  # ranks have not compared blocks

    def _blocks(self, numbers: Tensor) -> list[tuple[int, int]]:
        """Return the start and stop, among the kept slots, of each bidirectional block, such as an image."""
        numbers = numbers.cpu().expand(self.shape)
        rows = torch.arange(self.shape[0])[:, None] * (numbers.max() + 1)  # so that no two rows have a number in common
        kept = torch.where(numbers >= 0, numbers + rows, -1).flatten()[self._kept_slots]
        if len(found := _runs(kept)) != len(kept[kept >= 0].unique()):
            raise UnsupportedModelError("its mask has a bidirectional block whose tokens do not adjoin")
        return found

    def shard(self, x: Tensor) -> Tensor:
        """Take this rank's `[1, rows, ...]` from `[batch, width, ...]`."""
        mine = x.flatten(0, 1).index_select(0, self._inputs)[None]
        return mine if self.sequence_group is None else self.sequence_group.share(mine, 1)

    def counted(self, mask: Tensor | None) -> Tensor:
        """Say for each of this rank's rows whether it is a token that `mask` keeps, and no filler."""
        real = torch.ones(self.shape, dtype=torch.bool, device=self.device) if mask is None else mask.bool()
        is_token = torch.arange(self.rows, device=self.device) < len(self._mine_on_host)
        return self.shard(real.expand(self.shape))[0] & is_token

    def total(self, x: Tensor) -> Tensor:
        """All-reduce a value over all ranks that hold a part of the batch."""
        return self.layout.group.all_reduce(x if self.sequence_group is None else self.sequence_group.total(x))

    def without_fillers(self, x: Tensor) -> Tensor:
        """Cut `[1, tokens + fillers, ...]` to `[1, tokens, ...]`."""
        return x[:, : self.tokens] if self.fillers else x

    def with_fillers(self, x: Tensor) -> Tensor:
        """Pad `[1, tokens, ...]` with zeros to `[1, tokens + fillers, ...]`."""
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, self.fillers)) if self.fillers else x

    def gather(self, x: Tensor, zero_is_exact: bool = False) -> Tensor:
        """All-gather `[rows, ...]` into `[batch, width, ...]`, with zeros for dropped padding.

        One device would have other values there, so a gradient that reaches them is an error, unless `zero_is_exact`.
        """
        x = x if self.sequence_group is None else self.sequence_group.join(x, 0)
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
        """Return this rank's rows that have a target, those targets, and how many the whole batch has."""
        if tuple(targets.shape) != self.shape:
            raise ValueError(f"labels must have the input's shape, {self.shape}, not {tuple(targets.shape)}.")
        targets = targets.cpu()
        wanted = targets != IGNORED
        if (wanted & ~self.kept).any():
            raise ValueError(
                "Some labels would be predicted from padding, which is dropped. Set labels to -100 wherever "
                "attention_mask is 0, and for the first token after padding in the middle of a row."
            )
        if vocabulary is not None:
            wrong = targets[wanted & ((targets < 0) | (targets >= vocabulary))]
            if len(wrong):
                raise ValueError(
                    f"A label is {int(wrong[0])}, but the model has {vocabulary:,} tokens. Use -100 where there is "
                    "nothing to learn, and resize_token_embeddings for tokens that were added."
                )
        mine = targets.flatten()[self._mine_on_host]
        rows = (mine != IGNORED).nonzero()[:, 0]
        return self._to_device(rows), self._to_device(mine[rows]), int(wanted.sum())

    def _to_device(self, x: Tensor) -> Tensor:
        return upload(x, self.device)

    def _positions(self, given: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Return the position ids for the model, and those of the text, which show where documents start.

        Vision-language models have three rotary rows, which jump at every image, and may put the text's before them.
        """
        if not isinstance(given, Tensor) or given.ndim != 3:
            positions = self._on_host(given, "position_ids")
            return positions, positions
        rotary = torch.stack([self._whole(row, "position_ids") for row in given.cpu()])
        return rotary, rotary[0] if len(rotary) == 4 else None

    def _on_host(self, x: object, name: str) -> Tensor | None:
        return None if x is None else self._whole(x, name)

    def _whole(self, x: object, name: str) -> Tensor:
        """Return the input `name` on the host as `[batch, width]`, or refuse any other shape."""
        if not isinstance(x, Tensor) or tuple(x.shape) not in (self.shape, (1, self.shape[1])):
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise UnshardableCallError(
                f"{name} must be [batch, tokens], {self.shape}, but is {found}. A custom mask cannot be sharded: mark "
                "padding in a 2-D attention_mask, or packed documents by restarting position_ids."
            )
        return x.cpu().expand(self.shape)


def _runs(numbers: Tensor) -> list[tuple[int, int]]:
    """Return the start and stop of each run of one number, unless that is negative."""
    values, counts = numbers.unique_consecutive(return_counts=True)
    stops = counts.cumsum(0)
    return [*zip((stops - counts)[values >= 0].tolist(), stops[values >= 0].tolist())]
