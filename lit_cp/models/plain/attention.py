"""`F.scaled_dot_product_attention` and `nn.MultiheadAttention`, for sharded queries."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.compat import torch_compat
from lit_cp.models.plain.advice import DENSE_MASK, OTHER_KEYS, WEIGHTS
from lit_cp.models.plain.masks import Sight, read
from lit_cp.models.plain.place import Place, Share
from lit_cp.models.plain.rules import broadcast_part, elementwise
from lit_cp.models.plain.sharded import RULES, Deferred, Op, Sharded, local, local_at, shape_of, sharded, whole
from lit_cp.plan.mask import Mask

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _sdpa(op: Op) -> Any:
    q, k, v, mask = (op.argument(*named) for named in enumerate(("query", "key", "value", "attn_mask")))
    if not isinstance(q, Sharded) or type(mask) not in (Tensor, Sharded, torch.nn.Parameter, type(None)):
        return NotImplemented
    if q.place.dim < len(q.extent) - 2:  # attention along another axis, for each token alone
        q.place.share.witness("attention across")
        return NotImplemented if op.kwargs.get("enable_gqa") else q.place.share.draw(elementwise, op)
    options = op.argument(4, "dropout_p", 0.0), op.argument(5, "is_causal", False), op.kwargs.get("scale")
    return _attend(q, k, v, [] if mask is None else [mask], *options, op.kwargs.get("enable_gqa", False))


def _attend(
    q: Sharded, k: Tensor, v: Tensor, masks: list[Tensor], p: float, causal: bool, scale: float | None, gqa: bool
) -> Any:
    """As SDPA, under all of `masks` at once."""
    place, ndim = q.place, len(q.extent)
    share = place.share
    if place.dim != ndim - 2 or not place.is_flat:
        return NotImplemented
    if place.tokens == share.length and (causal or isinstance(k, Sharded)):
        share.witness("attention", causal or any(shape_of(mask)[-2:-1] > (1,) for mask in masks))
    cause = OTHER_KEYS if isinstance(k, Sharded) or isinstance(v, Sharded) else None
    if (cause or causal) and _is_self_attention(q, k, v):
        masks = [whole(mask) for mask in masks]
        if (rows := _recognise(share, masks, causal, ndim)) is not None:
            parts: list[Any] = [local_at(x, place) for x in (q, k, v)]
            out = _ring(share, [x[:, None] if ndim == 3 else x for x in parts], rows, scale, p)
            return sharded(out[:, 0] if ndim == 3 else out, place)
        cause = DENSE_MASK
    if cause is not None:
        share.report(cause)
    mine = [part if (part := broadcast_part(x, place, ndim)) is not None else _rows(x, place, ndim) for x in masks]
    if causal:
        keys = torch.arange(shape_of(k)[-2], device=q.device)
        mine.append(share.index(place.start, place.stop, q.device)[:, None] >= keys)
    if len(mine) > 1:
        mine = [reduce(operator.add, (_additive(x, q.dtype) for x in mine))]
    mask = mine[0] if mine else None
    attend = partial(F.scaled_dot_product_attention, local(q), whole(k), whole(v), mask, p, scale=scale, enable_gqa=gqa)
    out = share.draw(_drawing, attend) if p else attend()
    return sharded(out, place.at(out.ndim - 2))


def _drawing(attend: Callable[[], Tensor]) -> Tensor:
    """Draws even on a rank without queries, so that the shared stream moves on alike everywhere."""
    torch.rand((), device="cpu")
    return attend()


def _rows(mask: Tensor, place: Place, ndim: int) -> Tensor:
    if (rows := broadcast_part(whole(mask), place, ndim)) is None:
        raise ValueError(f"The attention mask has the shape {list(shape_of(mask))}, for {place.tokens} queries.")
    return rows


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def _is_self_attention(q: Sharded, k: Tensor, v: Tensor) -> bool:
    """Over the whole sequence, and in shapes that the ring takes."""
    ndim, keys = len(q.extent), shape_of(k)
    if ndim not in (3, 4) or len(keys) != ndim or keys[:-1] != shape_of(v)[:-1] or keys[0] != q.extent[0]:
        return False
    same_tokens = all(q.place.matches(x.place) for x in (k, v) if isinstance(x, Sharded))
    return same_tokens and q.place.tokens == keys[-2] == q.place.share.length and q.extent[1] % keys[1] == 0


def _recognise(share: Share, masks: list[Tensor], causal: bool, ndim: int) -> list[tuple[Mask, Tensor | None]] | None:
    """For each row of the batch, or one for all: its mask, and which of this rank's queries see no key."""
    if not masks and (share.order is None or not causal):
        return [(Mask.of((0, share.length), causal), None)]
    readings = [[Sight.causal(share.length)]] if causal else []
    for mask in masks:
        changes = None if mask.is_inference() else torch_compat.version(mask)
        if changes is None or share.masks.get(mask, (None,))[0] != changes:
            full = mask[(None,) * (ndim - mask.ndim)]
            share.masks[mask] = changes, read(full[:, None] if ndim == 3 else full, share.length)
        if (reading := share.masks[mask][1]) is None:
            return None
        readings.append(reading)
    rows = []
    for row in range(max(map(len, readings))):
        sight = reduce(operator.and_, (reading[row % len(reading)] for reading in readings))
        in_ring = sight if share.order is None else sight.reordered(share.order.numpy())
        if in_ring is None or (found := in_ring.mask()) is None:
            return None
        blind = torch.from_numpy(sight.counts == 0)
        rows.append((found, blind[share.positions] if blind.any() else None))
    return rows[:1] if all(found == rows[0][0] and blind is None for found, blind in rows) else rows


def _ring(
    share: Share, qkv: Sequence[Tensor], rows: list[tuple[Mask, Tensor | None]], scale: float | None, p: float
) -> Tensor:
    """On `[batch, heads, tokens, head_dim]`. Rows whose masks differ attend one after another."""
    outs = []
    for (mask, blind), q, k, v in zip(rows, *(x.transpose(1, 2).chunk(len(rows)) for x in qkv), strict=True):
        out = share.attend(q, k, v, mask, scale, p)
        outs.append(out if blind is None else out.masked_fill(blind.to(out.device)[:, None, None], 0))
    return (outs[0] if len(outs) == 1 else torch.cat(outs)).transpose(1, 2)


def _multi_head(op: Op) -> Any:
    bound = _MULTI_HEAD.bind(*op.args, **op.kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    query, heads = given.query, given.num_heads
    extra_keys = (given.bias_k, given.bias_v, given.static_k, given.static_v)
    if not isinstance(query, Sharded) or given.add_zero_attn or any(x is not None for x in extra_keys):
        return NotImplemented
    if query.place.dim != 0 or not query.place.is_flat or (given.is_causal and given.attn_mask is None):
        return NotImplemented
    batch = query.extent[1] if len(query.extent) == 3 else 1

    def by_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return F.linear(x, weight, bias).reshape(shape_of(x)[0], batch, heads, -1).permute(1, 2, 0, 3)

    weights = given.q_proj_weight, given.k_proj_weight, given.v_proj_weight
    weights = weights if given.use_separate_proj_weight else given.in_proj_weight.chunk(3)
    biases = [None] * 3 if given.in_proj_bias is None else given.in_proj_bias.chunk(3)
    q, k, v = map(by_head, (query, given.key, given.value), weights, biases)

    causal = given.is_causal and given.key_padding_mask is None and not given.need_weights  # torch trusts the hint then
    masks = []
    if (mask := given.attn_mask) is not None and not causal:
        masks.append(mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads)))
    if given.key_padding_mask is not None:
        masks.append(given.key_padding_mask.reshape(batch, 1, 1, -1))
    masks = [mask if mask.is_floating_point() else ~mask for mask in masks]  # here True hides a key
    out = _attend(q, k, v, masks, given.dropout_p * given.training, causal, None, False)
    out = F.linear(out.permute(2, 0, 1, 3).reshape(query.extent), given.out_proj_weight, given.out_proj_bias)
    if not given.need_weights:
        return out, None
    per_head = () if given.average_attn_weights else (heads,)
    extent = torch.Size([*query.extent[1:-1], *per_head, query.extent[0], shape_of(given.key)[0]])
    unread = local(out).new_empty([0] * len(extent)).as_subclass(Deferred)
    share, block = query.place.share, query.place.share.block

    def compute(q: Tensor, k: Tensor, *masks: Tensor) -> Tensor:
        """From no parameter, since FSDP may have freed them by then."""
        share.report(WEIGHTS, block)
        scores = sum((_additive(mask, q.dtype) for mask in masks), q * q.shape[-1] ** -0.5 @ k.mT)
        return (scores.softmax(-1) if per_head else scores.softmax(-1).mean(1)).reshape(extent)

    vars(unread).update(extent=extent, place=query.place, compute=compute, inputs=(q, k, *masks))
    return out, unread


RULES.update({F.scaled_dot_product_attention: _sdpa, F.multi_head_attention_forward: _multi_head})
