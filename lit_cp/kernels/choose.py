"""Which kernels could compute a kind of call, and which one gets each part of a call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from lit_cp.kernels import occupancy
from lit_cp.kernels.base import Kernel, Kind
from lit_cp.kernels.cpu import CpuKernel
from lit_cp.kernels.cudnn import CudnnKernel
from lit_cp.kernels.flash_attn import FLASH_ATTN_2, FLASH_ATTN_3, FLASH_ATTN_4
from lit_cp.kernels.flex import FlexKernel
from lit_cp.kernels.tiled import TiledKernel
from lit_cp.kernels.torch_flash import TorchFlashKernel
from lit_cp.plan.schedule import Call
from lit_cp.plan.segments import CAUSAL, FULL

TILED = TiledKernel()
# Of two that are about as fast, the earlier is taken.
KERNELS: tuple[Kernel, ...] = (
    FLASH_ATTN_3, FLASH_ATTN_4, CudnnKernel(), FLASH_ATTN_2, TorchFlashKernel(), FlexKernel(), CpuKernel(), TILED,
)  # fmt: skip


class Ranking(NamedTuple):
    """Kernels, best first, for calls that hold a long document, and for short documents and windows."""

    long: Sequence[Kernel]
    short: Sequence[Kernel]

    @staticmethod
    def fixed(kernels: Sequence[Kernel]) -> "Ranking":
        """One order for all calls."""
        return Ranking(kernels, kernels)

    def launches(self, call: Call, q: Tensor) -> Iterator[tuple[Kernel, Call]]:
        """Each kernel takes what it can of what those before it left. That depends on the call alone."""
        fewest_rows = occupancy.wave_rows(q.device) // 8  # about 2,000 on an H100
        is_long = call.window in (FULL, CAUSAL) and max(call.q.longest, call.k.longest) >= fewest_rows
        left = [call]
        for kernel in self.long if is_long else self.short:
            shares = [kernel.divide(part, q) for part in left]
            yield from ((kernel, piece) for share in shares for piece in share.taken)
            left = [part for share in shares for part in share.left]
        assert not left, "the last kernel takes any call"


def require_kernel_name(name: str) -> None:
    names = ["auto", *(kernel.name for kernel in KERNELS)]
    if name not in names:
        raise ValueError(f"kernel={name!r} is not known. Use one of {names}.")


def faster_package(kind: Kind) -> str | None:
    """What to install for a faster kernel, if there is one. Before Hopper, torch's own is as fast as any."""
    if FLASH_ATTN_4.would_support(kind) and not (FLASH_ATTN_3.supports(kind) or FLASH_ATTN_4.supports(kind)):
        return FLASH_ATTN_4.name
    return None


def candidates(name: str, kind: Kind) -> list[Kernel]:
    """The kernels to try, ending with the tiled one. A named kernel comes first, and others only if it needs them."""
    able = [kernel for kernel in KERNELS if kernel.supports(kind)]
    usual = [kernel for kernel in able if kernel.is_worth_trying(kind)]
    if name == "auto":
        return usual
    chosen = next((kernel for kernel in able if kernel.name == name), None)
    if chosen is None:
        raise ValueError(
            f"kernel={name!r} is not installed, or cannot compute {kind}. Use 'auto' or one of "
            f"{[kernel.name for kernel in able]}."
        )
    return list(dict.fromkeys([chosen, *([TILED] if chosen.takes_any_call else usual)]))
