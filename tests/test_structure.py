import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lit_cp

PACKAGE = Path(lit_cp.__file__).parent
ROOMS = ["plan", "kernels", "comm", "context", "transforms", "models", "strategy", "estimate", "finetune", "cli"]
FIRST_USE = {"torch": "kernels", "torch.distributed": "comm", "transformers": "models", "lightning": "strategy"}


def imports(room):
    nodes = [node for path in (PACKAGE / room).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    }


@pytest.mark.parametrize("room", ROOMS)
def test_imports_point_one_way(room):
    level = ROOMS.index(room)
    banned = [f"lit_cp.{above}" for above in ROOMS[level + 1 :]]
    banned += [library for library, lowest in FIRST_USE.items() if level < ROOMS.index(lowest)]
    assert not [name for name in imports(room) if name.startswith(tuple(banned))]


def test_import_is_light_and_still_registers_the_names():
    program = """
import sys, lit_cp
lit_cp.attention, lit_cp.ContextParallelGroup
assert not {"transformers", "triton", "lightning"} & set(sys.modules)
import lightning as L
assert type(L.Trainer(accelerator="cpu", strategy="lit_cp_ring").strategy) is lit_cp.ContextParallelStrategy
assert type(L.Fabric(accelerator="cpu", strategy="lit_cp").strategy) is lit_cp.FabricContextParallelStrategy
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(lit_cp, name).__doc__ for name in lit_cp.__all__)


def test_the_lightning_methods_that_are_overridden_still_exist():
    from lit_cp.strategy import loaders, preemption
    from lit_cp.strategy.checkpoints import connector, resume

    overridden = {
        resume.ResumableEpochLoop: "on_run_start advance on_advance_end _broadcast_sigterm_tensor on_save_checkpoint",
        connector.ResumingConnector: "_parse_ckpt_path resume_start restore_loops",
        loaders.PeerDataConnector: "_requires_distributed_sampler _resolve_sampler",
        loaders.PeerPredictionLoop: "_on_predict_epoch_end",
        preemption.Launcher: "launch",
    }
    assert all(hasattr(kind.__base__, name) for kind, names in overridden.items() for name in names.split())
