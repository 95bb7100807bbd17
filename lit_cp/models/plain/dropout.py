"""Which random stream an `nn.Dropout` outside the Hugging Face models draws from."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.modules import wrap_forward


class Dropouts:
    """The shared stream, so that what is whole stays alike on all ranks; sharded blocks draw apart by themselves.

    Once the user's code `is_by_hand`, any tensor may be a shard, and each rank has its own stream. A module keeps its
    choice until the next update, so that recomputation repeats it.
    """

    def __init__(
        self,
        parts: Iterable[nn.Module],
        is_by_hand: Callable[[], bool],
        own_stream: Callable[..., Any],
        fsdp_root: FsdpRoot,
    ) -> None:
        self._is_by_hand, self._own_stream, self._fsdp_root = is_by_hand, own_stream, fsdp_root
        self._choices: dict[nn.Dropout, tuple[int, bool]] = {}  # the update at which each was made, and "apart"
        for part in parts:
            if isinstance(part, nn.Dropout):
                wrap_forward(part, partial(self._draw, part))

    def drawing_apart(self) -> set[nn.Module]:
        return {part for part, (_, apart) in self._choices.items() if apart and part.training and part.p > 0}

    def _draw(self, part: nn.Dropout, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not part.training:
            return forward(*args, **kwargs)
        if part not in self._choices or self._choices[part][0] != self._fsdp_root.updates:
            self._choices[part] = self._fsdp_root.updates, self._is_by_hand()
        return self._own_stream(forward, *args, **kwargs) if self._choices[part][1] else forward(*args, **kwargs)
