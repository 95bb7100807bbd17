"""The launcher: starts a process for each rank with torchrun's environment, and ends them all if one fails."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence

from simulator import build
from simulator.options import parse

GRACE_SECONDS = 3  # for the other ranks to print their own errors, once one has failed


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    if obstacle := build.obstacle():
        sys.exit(f"simulate-gpu: {obstacle}")
    if options.command[0] != "-m" and not os.path.exists(options.command[0]):
        sys.exit(f"simulate-gpu: there is no script {options.command[0]}. For a module, use -m MODULE.")
    command = [sys.executable, "-P", "-u", "-m", "simulator.rank", str(build.library()), *arguments]

    # The port stays bound, so that no other run is given it. Rank 0 can still listen on it, since this never does.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        shared = _job_environment(options.ranks, reservation.getsockname()[1])
        ranks = [
            subprocess.Popen(command, env=shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)))
            for rank in range(options.ranks)
        ]
        _forward_signals(ranks)
        return _wait(ranks)


def _job_environment(ranks: int, port: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,  # by which Lightning knows that the ranks are already started
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def _forward_signals(ranks: Sequence[subprocess.Popen]) -> None:
    def forward(number: int, frame: object) -> None:
        for process in ranks:
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, forward)


def _wait(ranks: Sequence[subprocess.Popen]) -> int:
    """Wait for all ranks, or for the first that fails, and return its status as a shell would."""
    while not any(statuses := [process.poll() for process in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.05)
    rank, status = next((rank, status) for rank, status in enumerate(statuses) if status)
    deadline = time.monotonic() + GRACE_SECONDS
    for process in ranks:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    how = f"exited with status {status}" if status > 0 else f"was ended by {signal.Signals(-status).name}"
    print(f"simulate-gpu: rank {rank} {how}.", file=sys.stderr)
    return status if status > 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
