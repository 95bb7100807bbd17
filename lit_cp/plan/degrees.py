"""Fit the data, ring, Ulysses and tensor degrees to the devices."""

import math
from collections.abc import Collection
from typing import Literal, NamedTuple

Size = int | Literal["auto"]


class Degrees(NamedTuple):
    """The sizes of the data-, context- and tensor-parallel groups. Their product is the number of devices."""

    data: int
    context: int
    tensor: int


def divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]


def require_size(name: str, value: object, *, auto: bool = True) -> None:
    if not ((type(value) is int and value >= 1) or (auto and value == "auto")):
        raise ValueError(f"{name} must be a positive integer{' or auto' if auto else ''}, but is {value!r}.")


def fit_degrees(devices: int, context: Size, tensor: int, ulysses: Size, data: Size = "auto") -> Degrees:
    """Resolve "auto" sizes and check all against the devices. A ValueError names the sizes that do fit."""
    if devices % tensor:
        raise ValueError(
            f"tensor_parallel_size={tensor} does not divide the {devices} device(s). Use one of {divisors(devices)}."
        )
    left = devices // tensor
    if context == "auto":
        context = left if data == "auto" else max(left // data, 1)
    if left % context:
        raise ValueError(
            f"context_parallel_size={context} × tensor_parallel_size={tensor} does not divide the {devices} "
            f"device(s). Use a context_parallel_size from {divisors(left)}, or change devices and num_nodes."
        )
    if data not in ("auto", left // context):
        raise ValueError(
            f"data_parallel_size={data} × context_parallel_size={context} × tensor_parallel_size={tensor} is not "
            f"the {devices} device(s). Use data_parallel_size={left // context}, or leave it out."
        )
    if ulysses != "auto":
        require_ulysses_fits(ulysses, context)
    return Degrees(left // context, context, tensor)


def require_experts_fit(size: int, devices: int, experts: Collection[int] = ()) -> None:
    """Refuse an expert-parallel size that does not divide the devices, or any layer's number of `experts`."""
    if (common := math.gcd(devices, *experts)) % size:
        counts = " and ".join(map(str, sorted(set(experts))))
        what = f"the {devices} device(s)" if devices % size else f"the {counts} experts of a layer"
        also = "" if experts else " that divides the experts too"
        raise ValueError(f"expert_parallel_size={size} does not divide {what}. Use one of {divisors(common)}{also}.")


def require_ulysses_fits(ulysses: int, context: int) -> None:
    if context % ulysses:
        raise ValueError(
            f"ulysses_size={ulysses} does not divide the {context} context-parallel rank(s). "
            f"Use one of {divisors(context)}: 1 is ring attention, {context} is Ulysses."
        )
