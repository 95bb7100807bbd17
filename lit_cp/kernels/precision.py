"""Run a self-check with true fp32 products, whatever precision the user has chosen for training.

`torch.set_float32_matmul_precision("medium")`, `allow_tf32` and `fp32_precision` let torch round the factors of an fp32
product to TF32 or bf16. A check that allows for fp32's rounding would then refuse exact code, and one that measures the
rounding would allow so much that it missed real faults. The settings belong to the process, so they must be put back
exactly, down to which of them were never set and so follow a more general one.

cuDNN's convolutions are left alone. They use TF32 by default, so a check on a GPU has to hold with that anyway, and
torch has no way to bring their default back once it has been changed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

_backends: Any = torch.backends  # its settings are made at run time, and have no types
# An operator whose `fp32_precision` is "none" follows its back end's, which follows torch's. The most general is first.
_GENERAL = (_backends, _backends.cudnn, _backends.mkldnn)
_OPERATORS = (_backends.cuda.matmul, _backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn)


class _Precision(NamedTuple):
    """The state of both of torch's interfaces. torch raises when it reads the older one and finds them at odds."""

    matmul: str  # as `torch.set_float32_matmul_precision` takes it
    operators: tuple[str, ...]  # the `fp32_precision` of each of `_OPERATORS`


_FULL = _Precision("highest", ("ieee",) * len(_OPERATORS))
_TRAINING: ContextVar[_Precision | None] = ContextVar("lit_cp_training_precision", default=None)  # set during a check


@contextmanager
def full_precision() -> Iterator[None]:
    """Inside, fp32 products are computed in fp32. It may be nested, or used as a decorator."""
    with _using(_FULL) as before:
        token = _TRAINING.set(_TRAINING.get() or before)
        try:
            yield
        finally:
            _TRAINING.reset(token)


@contextmanager
def training_precision() -> Iterator[bool]:
    """Suspend `full_precision`, and yield whether it was in force.

    torch.compile keeps a graph for each setting. A check of the graph that training uses must look it up in here.
    """
    if (training := _TRAINING.get()) is None:
        yield False
        return
    with _using(training):
        yield True


@contextmanager
def _using(precision: _Precision) -> Iterator[_Precision]:
    """Yields the state that it replaced."""
    operators = _own_settings()
    _set_operators(_FULL.operators)  # these are at odds with no value of the older setting, which can now be read
    before = _Precision(torch.get_float32_matmul_precision(), operators)
    try:
        _set(precision)
        yield before
    finally:
        _set(before)


def _own_settings() -> tuple[str, ...]:
    """What each operator was set to. torch reports the value that it inherits, so the general ones are cleared."""
    with ExitStack() as stack:
        for general in _GENERAL:
            stack.callback(setattr, general, "fp32_precision", general.fp32_precision)
            general.fp32_precision = "none"
        return tuple(operator.fp32_precision for operator in _OPERATORS)


def _set(precision: _Precision) -> None:
    torch.set_float32_matmul_precision(precision.matmul)  # first, since it also writes the operators' settings
    _set_operators(precision.operators)


def _set_operators(values: tuple[str, ...]) -> None:
    for operator, value in zip(_OPERATORS, values, strict=True):
        operator.fp32_precision = value
