"""Cast a module to half precision, as `bf16-true` and `16-true` ask, without ruining its positional encoding.

A rotary frequency is multiplied by a position. Rounded to bf16 it is off by up to 0.4%, which at position 100,000 is
many whole turns. So those buffers keep their dtype. Nothing marks them as such, so they are recognised among the
buffers with "freq" in their name. Any other, such as a table of class frequencies, is cast as Lightning casts it.
"""

import re

import torch
from torch import Tensor, nn

from lit_cp.compat.torch_compat import tensor_tables

# A name that says no more than "frequencies", or starts as `freqs_cis` and `freqs_cos` do.
_PLAIN_NAME = re.compile(r"_*(freq|frequency|frequencies|freqs(_.*)?)")
# Any of these words beside "freq" says that it is about angles, as in `inv_freq` and `sinusoid_freq`.
_ANGLE_WORD = re.compile(
    r"inv(erse)?(freqs?)?|rope|rotary|rot|theta|angular|cis|cos|sin|sinusoid(al)?|fourier|position(al)?"
)
_ENCODING_CLASS = re.compile(r"Rotary|Rope|RoPE|ROPE|Sinusoid|Fourier|Timestep|Positional|PosEmb|PositionEmb")


def cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """`module.to(dtype)`, except that rotary frequencies and complex buffers stay as they are."""
    kept = []
    for part in module.modules():
        _, buffers = tensor_tables(part)
        for name, x in buffers.items():
            if x is not None and (x.is_complex() or _is_rotary(part, name, x)):
                kept.append((buffers, name, x))
    for buffers, name, x in kept:
        if x.is_complex():
            buffers[name] = x.real  # or torch would warn that it discards the imaginary part
    try:
        module.to(dtype=dtype)
    finally:
        for buffers, name, x in kept:
            buffers[name] = x
    return module


def _is_rotary(owner: nn.Module, name: str, x: Tensor) -> bool:
    """Whether this buffer holds the frequencies of a rotary or sinusoidal encoding, by its name, owner or values."""
    if "freq" not in name:
        return False
    if _PLAIN_NAME.fullmatch(name) or any(_ANGLE_WORD.fullmatch(word) for word in name.split("_")):
        return True
    # A whole model may be named for its encoding too, but that has layers.
    has_layers = any(list(child.parameters()) for child in owner.children())
    if _ENCODING_CLASS.search(type(owner).__name__) and not has_layers:
        return True
    return _is_geometric(x)


def _is_geometric(x: Tensor) -> bool:
    """Whether the values are `base ** -(i / n)` for i = 0, 1, ..., as plain RoPE's are."""
    if x.is_meta or not x.is_floating_point() or x.numel() < 3:
        return False
    values = x.detach().flatten().cpu().double()
    ratios = values[1:] / values[:-1]
    return bool(values[0] == 1 and 0 < ratios[0] < 1) and torch.allclose(ratios, ratios[0], rtol=1e-4)
