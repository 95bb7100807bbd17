"""`scripts/simulate-gpu` starts ranks as torchrun would, ends them together, and explains what it cannot run."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from simulator import build
from tests.simulated.cards import simulate


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["0", "x.py"], "0 is not a positive number"),
        (["2"], "give a script"),
        (["2", "-m"], "give a script"),
        (["2", "--report", "x.py"], "options go before RANKS"),
        (["--memory", "nan", "2", "x.py"], "nan is not a positive number"),
        (["2", "missing.py"], "there is no script missing.py"),
    ],
)
def test_a_bad_command_line_is_explained(arguments, said):
    run = simulate(*arguments)
    assert run.returncode and said in run.stdout and "Traceback" not in run.stdout


def test_a_cuda_build_of_torch_is_refused(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.13.0+cu130'\ncuda: str | None = '13.0'\n")
    run = simulate(1, "-m", "this", PYTHONPATH=str(tmp_path))
    assert run.returncode == 1 and "needs a CPU build of torch" in run.stdout and "2.13.0+cu130" in run.stdout


def test_a_missing_compiler_is_named(monkeypatch):
    if reason := build.obstacle():
        pytest.skip(reason)
    monkeypatch.setattr(shutil, "which", lambda program: None)
    assert "no g++ on PATH" in build.obstacle()


@pytest.mark.slow
def test_a_rank_that_fails_ends_the_others(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, sys, threading
threading.Thread(target=threading.Event().wait).start()  # an orderly exit would wait for it
if os.environ["RANK"] == "1":
    sys.exit(7)
""")
    run = simulate(2, tmp_path / "script.py")
    assert run.returncode == 7 and "rank 1 exited with status 7" in run.stdout


@pytest.mark.slow
def test_runs_that_start_together_share_one_build_and_get_their_arguments_and_path(tmp_path):
    (tmp_path / "lit_cp.py").write_text(f"""
import sys, torch.distributed as dist
dist.init_process_group("nccl")
dist.barrier()
log = open({str(tmp_path)!r} + f"/{{sys.argv[2]}}-{{dist.get_rank()}}", "w")
log.write(repr(sys.argv[1:]))  # and never closed
""")
    (tmp_path / "scripts").mkdir()
    (script := tmp_path / "scripts" / "script.py").write_text("import lit_cp")
    environment = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda name: simulate(2, script, "--report", name, **environment), "ab"))
    assert [run.returncode for run in runs] == [0, 0], runs
    assert sum("building" in run.stdout for run in runs) == 1
    for name in ("a-0", "a-1", "b-0", "b-1"):
        assert (tmp_path / name).read_text() == repr(["--report", name[0]])


@pytest.mark.slow
def test_the_report_gives_each_steps_figures_and_lines(tmp_path):
    (tmp_path / "script.py").write_text("""import torch
weight = torch.zeros(1000, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for step in (1, 2):
    weight.sum().backward()
    for _ in range(step):
        weight[0].item()
    optimizer.step()
""")
    printed = simulate("--report", 1, tmp_path / "script.py").stdout
    assert re.findall(r"step (\d): (\d) host syncs", printed) == [("1", "1"), ("2", "2")], printed
    assert "2 x sync: _local_scalar_dense at script.py:7" in printed
