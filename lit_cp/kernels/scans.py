"""Run a scan over several documents on one device: in one launch, or in pieces that carry the state on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_cp.plan.schedule import Rows

PIECE = 512  # tokens; torch's reference scans take time and memory that grow faster than their length


class Scan(Protocol):
    """`tensors` are `[1, tokens, ...]`, and hold `runs` one after another. `initial` has a state for each run.

    It returns the output and, if it was given initial states, the final ones.
    """

    def __call__(
        self, tensors: Sequence[Tensor], runs: Rows, initial: Tensor | None
    ) -> tuple[Tensor, Tensor | None]: ...


@dataclass(frozen=True)
class InPieces:
    """A `Scan` made of `step(state, *tensors) -> (output, state)`, which knows nothing of documents.

    Each piece is computed again in backward: the reference scans would keep up to 110 kB a token and head.
    """

    step: Callable[..., tuple[Tensor, Tensor]]

    def __call__(self, tensors: Sequence[Tensor], runs: Rows, initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
        sizes = [[len(run[at : at + PIECE]) for at in range(0, len(run), PIECE)] for run in runs.runs]
        pieces = zip(*(x.split([size for own in sizes for size in own], 1) for x in tensors))
        outputs, finals = [], []
        with torch.autocast(tensors[0].device.type, enabled=False):
            for index, own in enumerate(sizes):
                state = None if initial is None else initial[index : index + 1]
                for _ in own:
                    out, state = checkpoint(
                        self.step, state, *next(pieces), use_reentrant=False, preserve_rng_state=False
                    )
                    outputs.append(out)
                finals += [] if initial is None or state is None else [state]
        return torch.cat(outputs, 1), torch.cat(finals) if finals else None
