"""What `--report` prints for each optimizer step."""

import os
import sys

from simulator.measurement import Measurement


def print_step(number: int, found: Measurement) -> None:
    """Print the totals. Rank 0 adds the lines behind them, which are mostly the same on the other ranks."""
    rank = int(os.environ["RANK"])
    lines = [
        f"simulate-gpu: rank {rank}, step {number}: {found.syncs.total()} host syncs, "
        f"{found.host_collectives.total()} blocking host collectives, "
        f"{found.nccl_operations.total()} NCCL operations, {found.launches:,} launches, "
        f"peak {found.peak_device_bytes:,} device bytes, "
        f"{found.peak_pinned_bytes:,} pinned bytes ({found.held_pinned_bytes:,} held)"
    ]
    if rank == 0:
        for label, counter in (
            ("sync", found.syncs),
            ("gloo", found.host_collectives),
            ("nccl", found.nccl_operations),
        ):
            lines += [f"  {count:5} x {label}: {event}" for event, count in counter.most_common()]
        for kernel, count in sorted(found.attention_launches.items()):
            lines.append(f"  {count:5} x attention: {kernel}, {found.attention_pairs[kernel]:,} query-key pairs")
    sys.stderr.write("\n".join(lines) + "\n")  # in one piece, so that the ranks' reports do not mix
