"""Free host memory is the least that the machine and any cgroup around the process have left."""

from unittest import mock

import pytest

from lit_cp.parallel.host_memory import host_memory

GB = 10**9
UNLIMITED = 9223372036854771712  # as cgroup v1 writes it
V2_MOUNT = "30 23 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """37 36 0:33 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


def v2(limit, used, cache=0, high="max"):
    stat = f"anon 1\nfile {3 * cache}\nshmem {2 * cache}\nactive_file {cache // 4}\ninactive_file {3 * cache // 4}"
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


def v1(limit, used, cache=0, inherited=UNLIMITED):
    stat = f"inactive_file 7\nhierarchical_memory_limit {min(limit, inherited)}\ntotal_inactive_file {cache}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


# /proc/self/cgroup, /proc/self/mountinfo, the folders under /sys/fs/cgroup, and the free and total GB
CASES = {
    "no cgroups": ("", "", {}, (900, 1000)),
    "v2 with no limit": ("0::/user", V2_MOUNT.format("/"), {"user": v2("max", 5 * GB)}, (900, 1000)),
    "v2 with a limit that the host cannot honour": (
        "0::/user", V2_MOUNT.format("/"), {"user": v2(2000 * GB, 5 * GB)}, (900, 1000),
    ),
    "v2 under SLURM, where the job has less left than its step": (
        "0::/slurm/job_7/step_0/task_3",
        V2_MOUNT.format("/"),
        {
            "slurm/job_7": v2(200 * GB, 190 * GB, cache=40 * GB),
            "slurm/job_7/step_0": v2(100 * GB, 20 * GB),
            "slurm/job_7/step_0/task_3": v2("max", 5 * GB),
            "slurm/job_8": v2(GB, GB),
        },
        (50, 200),
    ),
    "v2 in a container's own namespace": ("0::/", V2_MOUNT.format("/"), {"": v2(64 * GB, 4 * GB)}, (60, 64)),
    "v2 above memory.high": ("0::/", V2_MOUNT.format("/"), {"": v2(64 * GB, 50 * GB, high=48 * GB)}, (0, 48)),
    "v2 seen from outside its namespace": ("0::/../a", V2_MOUNT.format("/b"), {"": v2(8 * GB, GB)}, (7, 8)),
    "v1 under SLURM, beside an empty v2 tree": (
        "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/other\n0::/",
        V1_MOUNTS.format("/"),
        {
            "memory": v1(UNLIMITED, 100 * GB),
            "memory/other": v1(GB, GB),
            "memory/slurm/job_7": v1(200 * GB, 90 * GB, cache=30 * GB),
            "memory/slurm/job_7/step_0": v1(UNLIMITED, 20 * GB, inherited=200 * GB),
        },
        (140, 200),
    ),
    "v1 under Kubernetes, where the pod's limit is not mounted": (
        "4:memory:/kubepods/pod1/box",
        V1_MOUNTS.format("/kubepods/pod1/box"),
        {"memory": v1(UNLIMITED, 2 * GB, inherited=32 * GB)},
        (30, 32),
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, case):
    own, mounts, folders, expected = CASES[case]
    files = {"proc/self/cgroup": own, "proc/self/mountinfo": mounts} if own else {}
    for folder, contents in folders.items():
        files |= {f"sys/fs/cgroup/{folder}/{name}": text for name, text in contents.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    with mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=900 * GB, total=1000 * GB)):
        found = host_memory(tmp_path)
    assert (found.available / GB, found.limit / GB) == expected
    assert ("cgroup" in str(found)) == (expected != (900, 1000))
