"""Direct preference optimisation (Rafailov et al., 2023), on pairs that are packed into one row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.parallel.outputs import IGNORED


def pair_margins(log_ratios: Tensor, labels: Tensor, rejected: Tensor) -> Tensor:
    """Return, for each pair, how much more the model prefers its chosen answer than the reference does, in nats.

    All three are `[1, tokens]`. `log_ratios` is each token's log-probability less the reference's, and `rejected` is
    true on the second half of each pair. A fully masked pair only pads a data-parallel rank, and is left out.
    """
    log_ratios, labels, rejected = log_ratios[0], labels[0], rejected[0]
    # Each token's pair: a new one begins wherever a rejected answer ends.
    pair = F.pad(rejected[:-1] & ~rejected[1:], (1, 0)).cumsum(0)
    members = pair == torch.arange(int(pair[-1]) + 1, device=pair.device)[:, None]  # [pairs, tokens]
    margins = (torch.where(rejected, -log_ratios, log_ratios) * members).sum(1)
    return margins[(members & (labels != IGNORED)).any(1)]


def pair_losses(margins: Tensor, beta: float) -> Tensor:
    """Return each pair's DPO loss."""
    return -F.logsigmoid(beta * margins)
