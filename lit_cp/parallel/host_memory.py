"""How much host memory this process may use.

psutil reports the whole machine. SLURM, Kubernetes and Docker give a job less, through a cgroup, and the kernel kills a
process that goes beyond it. The limit may be set on any ancestor of the process's own cgroup (SLURM sets it on the job
and the step, and puts the process in a task below them), so every level is read, under cgroup v1 and v2.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class HostMemoryError(OSError):
    """The host, or the job's cgroup, has too little memory. It is no MemoryError, whose hints are about the device."""


class HostMemory(NamedTuple):
    """In bytes, for all the processes of this machine or cgroup together."""

    available: int
    limit: int
    owner: str  # whose limit it is, for messages

    def __str__(self) -> str:
        return f"{self.owner} has {self.available / 1e9:,.1f} of {self.limit / 1e9:,.1f} GB free"


class _Files(NamedTuple):
    """What one version of cgroups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # keys of memory.stat; the kernel drops this memory before it kills anything


# By the type of the file system. Above memory.high a process is not killed, but without swap it all but stops.
_FILES = {
    "cgroup": _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    "cgroup2": _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def host_memory(root: Path = Path("/")) -> HostMemory:
    """The machine's memory, or that of the cgroup around this process that has the least left.

    `root` is the folder that holds `proc` and the cgroup mounts.
    """
    machine = psutil.virtual_memory()
    tightest = HostMemory(machine.available, machine.total, "the host")
    for folder, files in _memory_cgroups(root):
        cgroup = _read_cgroup(folder, files)
        if cgroup is not None and cgroup.available < tightest.available:
            tightest = cgroup
    return tightest


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """The folder of this process's cgroup, and of each ancestor that is mounted."""
    own: dict[str, PurePosixPath] = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)

    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        if kind not in own or (kind == "cgroup" and "memory" not in file_system.split()[-1].split(",")):
            continue
        # A container often mounts only its own part of the tree, while /proc still gives the path from the true root.
        mounted_part, mount_point = mount.split()[3:5]
        below = own[kind].relative_to(mounted_part) if own[kind].is_relative_to(mounted_part) else PurePosixPath()
        for level in (below, *below.parents):
            yield root / mount_point.lstrip("/") / level, _FILES[kind]


def _read_cgroup(folder: Path, files: _Files) -> HostMemory | None:
    """The limit of one cgroup and what is left of it, or None if it sets no limit."""
    stat = {key: int(value) for key, value in map(str.split, _lines(folder / "memory.stat"))}
    limits = [int(line) for name in files.limits for line in _lines(folder / name) if line != "max"]
    if "hierarchical_memory_limit" in stat:  # v1 also tells of ancestors that are not mounted
        limits.append(stat["hierarchical_memory_limit"])
    if not limits:
        return None
    usage = sum(map(int, _lines(folder / files.usage)))
    held = max(usage - sum(stat.get(key, 0) for key in files.page_cache), 0)
    return HostMemory(max(min(limits) - held, 0), min(limits), "the job's cgroup")


def _lines(path: Path) -> list[str]:
    """The file's lines. There are none if it is absent or may not be read, as on other systems than Linux."""
    try:
        return path.read_text(errors="replace").strip().splitlines()
    except OSError:
        return []
