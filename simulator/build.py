"""Build the simulator's C++ library, once for each version of its source and of torch."""

import ast
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w"]


def obstacle() -> str | None:
    """Why the simulator cannot run with this Python, and what to do about it; None if it can."""
    if sys.platform != "linux":
        return f"The simulator needs Linux, and this is {sys.platform}."
    if find_spec("torch") is None:
        return f"{sys.executable} has no torch. Run scripts/setup, or put a Python with a CPU build of torch on PATH."
    version = _torch_version()
    if version.get("cuda") or version.get("hip"):
        return (
            f"The simulator needs a CPU build of torch, and {sys.executable} has {version['__version__']}, which "
            "brings its own CUDA device. Use an environment with a CPU build, or torchrun on real cards."
        )
    if shutil.which("g++") is None:
        return "The simulator compiles a small C++ library, and there is no g++ on PATH. Install g++ 11 or later."
    return None


def library() -> Path:
    """The built library, from the user's cache. Of several runs that start together, one builds and the rest wait."""
    torch = _torch_folder()
    digest = hashlib.sha256(repr((FLAGS, str(torch), _torch_version())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lit_cp" / "simulator"
    path = cache / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile(torch, path)
    return path


def _compile(torch: Path, path: Path) -> None:
    print(f"simulate-gpu: building {path}, which takes some seconds.", file=sys.stderr, flush=True)
    unfinished = path.with_suffix(".unfinished")  # so that no run loads half a file
    linking = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    command = ["g++", *FLAGS, f"-I{torch / 'include'}", str(SOURCES / "library.cpp"), "-o", str(unfinished), *linking]
    if subprocess.run(command).returncode:
        sys.exit(f"simulate-gpu: g++ could not build the library against torch {_torch_version()['__version__']}.")
    unfinished.replace(path)


def _torch_folder() -> Path:
    return Path(find_spec("torch").origin).parent.resolve()


def _torch_version() -> dict[str, str | None]:
    """The constants of `torch.version`, read without the seconds that importing torch takes."""
    constants = {}
    for statement in ast.parse((_torch_folder() / "version.py").read_text()).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(statement.value, ast.Constant):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            constants[ast.unparse(target)] = statement.value.value
    return constants
