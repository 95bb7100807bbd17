"""The command line of `scripts/simulate-gpu`, which the launcher and each rank both read."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass

H100_GB = 80 * 2**30 / 1e9


@dataclass(frozen=True)
class Options:
    ranks: int
    command: list[str]  # a script or `-m MODULE`, and its arguments
    report: bool
    memory: float
    sms: int
    compile_kernels: bool


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="simulate-gpu",
        usage="%(prog)s [OPTIONS] RANKS (SCRIPT | -m MODULE) [ARGS]",
        description="Run a script as torchrun would, on simulated H100s. Mixed devices, stream races and early frees "
        "fail the run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--report", action="store_true", help="print host syncs, collectives, launches and peak bytes for each step")
    add("--memory", type=_positive(float), default=H100_GB, metavar="GB", help="a card's size (default: an H100's)")
    add("--sms", type=_positive(int), default=2, metavar="N", help="a card's SMs (default: 2; an H100 has 132)")
    add("--compile-kernels", action="store_true", help="also build each compiled graph's Triton kernels for sm_90")
    add("ranks", type=_positive(int), metavar="RANKS", help="the number of processes, each with a card")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script or -m MODULE, and its arguments")
    options = Options(**vars(parser.parse_args(arguments)))
    if options.command in ([], ["-m"]):
        parser.error("give a script, or -m MODULE, after RANKS")
    if options.command[0].startswith("-") and options.command[0] != "-m":
        parser.error(f"{options.command[0]} stands where the script should; options go before RANKS")
    return options


def _positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < 1e9:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number below 1e9")
        return kind(text)

    return number
