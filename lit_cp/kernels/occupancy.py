"""How much work fills a device. Ulysses' stages, cuDNN's tiles and the kernels' trial are all sized by it.

A flash kernel gives each streaming multiprocessor (SM) one block of rows of one head at a time: query rows in forward,
and key rows in backward. One block on every SM is a wave. A launch of less than a wave leaves SMs idle, and so does
one whose longest block outlasts the others, as the last block of a causal document does.
"""

from functools import cache

import torch

BLOCK_ROWS = 128
_CPU_WAVE_ROWS = 1024  # a CPU is always full, but calls and exchanges for less than this are not worth their overhead


@cache
def wave_rows(device: torch.device) -> int:
    """The rows, summed over heads, that the device computes at once: 16,896 on an H100."""
    if device.type != "cuda":
        return _CPU_WAVE_ROWS
    return torch.cuda.get_device_properties(device).multi_processor_count * BLOCK_ROWS


def floor_power_of_two(number: int) -> int:
    """The largest power of two that is at most `number`, which must be positive."""
    return 1 << (number.bit_length() - 1)
