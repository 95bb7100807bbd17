"""A model's output whose long tensors stay sharded until they are read."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100


class ShardedOutput:
    """Reads like transformers' ModelOutput. Reading a lazy field is a collective: all ranks must do it, or none.

    It is deliberately no Mapping and no dataclass, since FSDP and Lightning walk those and would read every field.
    """

    def __init__(
        self,
        kind: type,
        eager: dict[str, Any],
        lazy: dict[str, Callable[[], Any]],
        log_probs: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.kind, self.log_probs = kind, log_probs
        self.eager = {name: value for name, value in eager.items() if value is not None and name not in lazy}
        self._lazy = dict(lazy)

    def keys(self) -> list[str]:
        order = dict.fromkeys([*self.kind.__dataclass_fields__, *self.eager])  # type: ignore[attr-defined]
        return [name for name in order if name in self.eager or name in self._lazy]

    @torch.compiler.disable
    def get(self, name: str, default: Any = None) -> Any:
        if name in self._lazy:
            self.eager[name] = self._lazy[name]()
            del self._lazy[name]
        return self.eager.get(name, default)

    def __getattr__(self, name: str) -> Any:
        if name == "past_key_values":
            return None
        if name.startswith("_") or name == "kind" or not (name in self.kind.__dataclass_fields__ or name in self.eager):  # type: ignore[attr-defined]
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(map(self.get, self.keys()[key]))
        if isinstance(key, str) and key not in self:
            raise KeyError(key)
        return self.get(key if isinstance(key, str) else self.keys()[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def to_tuple(self) -> tuple[Any, ...]:
        return self[:]

    values = to_tuple

    def items(self) -> list[tuple[str, Any]]:
        return list(zip(self.keys(), self[:]))

    def gathered(self) -> Any:
        """The ModelOutput that one device would have returned."""
        return self.kind(**dict(self.items()))

    def __repr__(self) -> str:
        return f"ShardedOutput({self.kind.__name__}, {self.keys()})"


def token_log_probs(output: Any, labels: Tensor) -> Tensor:
    """`[batch, tokens]` in fp32: entry t is the log-probability of `labels[:, t]`, given the tokens before it.

    It is 0 at the first position and where the label is -100. `output` is what a causal language model returned.
    Under the strategy no full logits are formed, and every rank gets the whole result.
    """
    if isinstance(output, ShardedOutput) and output.log_probs is not None:
        predicted = output.log_probs(next_tokens(labels))
    elif output.logits.shape[:2] != labels.shape:
        raise ValueError(
            f"labels must have the input's shape, {tuple(output.logits.shape[:2])}, not {tuple(labels.shape)}."
        )
    else:
        predicted = log_probs_of(output.logits, next_tokens(labels))
    return F.pad(predicted[:, :-1], (1, 0))


def next_tokens(labels: Tensor, ignored: int = IGNORED) -> Tensor:
    """What each position should predict."""
    return F.pad(labels[:, 1:], (0, 1), value=ignored)


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return -losses.view(targets.shape)
