"""A dense mask is read as exactly the pairs that it allows, or not at all."""

import pytest
import torch

from lit_cp.models.plain.masks import read_mask

TOKENS = 41
QUERY, KEY = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
CAUSAL = KEY <= QUERY
KINDS = {
    "causal": CAUSAL,
    "window": CAUSAL & (QUERY - KEY < 7),
    "two-sided window": (QUERY - KEY).abs() < 4,
    "documents": CAUSAL & (QUERY // 9 == KEY // 9),
    "frames": KEY // 8 <= QUERY // 8,
    "prefix": CAUSAL | (KEY < 11),
    "right padding": (KEY < 30).expand(TOKENS, -1),
    "left padding": CAUSAL & (KEY >= 6),
    "holes": CAUSAL & (KEY % 10 != 3),
}


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_slices_hold_each_allowed_pair_once(name, additive):
    allowed = KINDS[name]
    (ranges,) = read_mask((allowed.float().log() if additive else allowed)[None, None], TOKENS)
    counts = torch.zeros(TOKENS, TOKENS, dtype=torch.long)
    for q, k, band in ranges.to_mask().slices:
        for i in q:
            counts[i, [j for j in k if band.nearest <= i - j <= band.farthest]] += 1
    sees = allowed.any(1)
    assert torch.equal(counts[sees], allowed[sees].long())
    assert torch.equal(torch.from_numpy(ranges.counts > 0), sees)


@pytest.mark.parametrize("mask", [(QUERY - KEY) % 2 == 0, -(QUERY - KEY).abs().float()], ids=["strided", "bias"])
def test_other_masks_are_not_taken_for_these(mask):
    assert read_mask(mask[None, None], TOKENS) is None
