"""The strategies' arguments that decide how a model is parallelised."""

from dataclasses import dataclass
from typing import Literal

from lit_cp.kernels.choose import require_kernel_name
from lit_cp.plan.degrees import Size, require_size

Checkpointing = bool | Literal["keep_attention"]


@dataclass(frozen=True)
class Options:
    """`ContextParallelStrategy` documents each field."""

    context_parallel_size: Size = "auto"
    tensor_parallel_size: int = 1
    ulysses_size: Size | Literal["all"] = "auto"
    fp8: bool = False
    activation_checkpointing: Checkpointing = False
    activation_offload: bool = False
    cpu_offload: bool = False
    tile_size: Size | None = "auto"
    shard_size: Size = "auto"
    data_parallel_size: Size = "auto"
    gather_bf16: bool = False
    kernel: str = "auto"
    check_model: bool = True

    def __post_init__(self) -> None:
        for name in ("context_parallel_size", "shard_size", "data_parallel_size"):
            require_size(name, getattr(self, name))
        require_size("tensor_parallel_size", self.tensor_parallel_size, auto=False)
        if self.ulysses_size != "all":
            require_size("ulysses_size", self.ulysses_size)
        if self.tile_size is not None:
            require_size("tile_size", self.tile_size)
        if self.activation_checkpointing not in (True, False, "keep_attention"):
            raise ValueError(
                f"activation_checkpointing is {self.activation_checkpointing!r}; use True, False or 'keep_attention'."
            )
        require_kernel_name(self.kernel)

    @property
    def recomputes(self) -> bool:
        """Offloading moves what checkpointing keeps, so it turns checkpointing on."""
        return bool(self.activation_checkpointing) or self.activation_offload

    def loss_tile(self, device_type: str) -> int | None:
        if self.tile_size == "auto":
            return 2048 if device_type == "cuda" else 256
        return self.tile_size

    def mlp_tile(self, device_type: str) -> int | None:
        """Tiles are recomputed in backward. Left to itself, this is done only where that would happen anyway."""
        if self.tile_size == "auto":
            return None if not self.recomputes else 8192 if device_type == "cuda" else 1024
        return self.tile_size
