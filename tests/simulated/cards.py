"""Run a command or a function on simulated cards, through `scripts/simulate-gpu`."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from simulator.build import obstacle

ROOT = Path(__file__).parents[2]
# What lit_cp says when a fast path gives way to a slow one.
FALLBACKS = ("without fusion", "does not use", "tiled PyTorch attention")


def simulate(*arguments, **environment):
    """The finished process, with all that it printed in `stdout`. The test is skipped where no simulator can run."""
    if reason := obstacle():
        pytest.skip(reason)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for a checkout that has no .venv
    return subprocess.run(
        [ROOT / "scripts" / "simulate-gpu", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def on_cards(size, function, *arguments, options=()):
    """What `function(*arguments)` returns on each of `size` ranks. A launch takes seconds, so give it many cases."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        run = simulate(*options, size, "-m", __name__, folder)
        assert run.returncode == 0, run.stdout
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


if __name__ == "__main__":
    function, arguments = pickle.loads(Path(sys.argv[1], "call").read_bytes())
    Path(sys.argv[1], os.environ["RANK"]).write_bytes(pickle.dumps(function(*arguments)))
