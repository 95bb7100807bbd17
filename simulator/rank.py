"""One rank: makes the cards, runs the script, and fails if there was a stream race or an early free."""

import atexit
import ctypes
import gc
import io
import os
import runpy
import signal
import sys
import traceback
from contextlib import nullcontext, suppress
from typing import NoReturn

from simulator import events, native
from simulator.measurement import measure_steps
from simulator.options import Options, parse
from simulator.report import print_step

PR_SET_PDEATHSIG = 1


def main(library: str, options: Options) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # no rank outlives a launcher that is killed
    atexit.register(_exit, 0)  # registered first, so it runs after the script's threads and exit handlers
    try:
        _make_cards(library, options)
        with measure_steps(print_step) if options.report else nullcontext():
            _run(options.command)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code
        else:
            print(stop.code, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    else:
        status = 0
    if status:
        _exit(status)  # at once: the script's threads may be waiting for the other ranks


def _exit(status: int) -> NoReturn:
    """End the process without finalising Python.

    torch's own threads drop tensors just after a backward pass or a collective. One that then finds Python finalising
    aborts the process.
    """
    if events.faults:
        print(f"simulate-gpu: rank {os.environ['RANK']} had {events.faults.total()} stream fault(s).", file=sys.stderr)
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # it is closed
                file.flush()
    os._exit(status or int(bool(events.faults)))


def _make_cards(library: str, options: Options) -> None:
    native.load(library, options.ranks, round(options.memory * 1e9), events.on_native_event)

    # These import torch, which must come after the library is loaded.
    from simulator import attention, compiler, cuda, gloo, nccl, operators, project

    cuda.install(options.sms)
    operators.install()
    attention.install()
    gloo.install()
    nccl.install()
    compiler.install(options.compile_kernels)
    project.install()


def _run(command: list[str]) -> None:
    """Run a script or a module, with the `sys.argv` and `sys.path` that Python would give it."""
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1], parse(sys.argv[2:]))
