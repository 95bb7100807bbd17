"""On simulated cards, pinned memory is as large as what it holds, and `lit-cp estimate` predicts the peak."""

import gc
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import simulator
from lit_cp.checkpoint.snapshot import Snapshots
from lit_cp.parallel.activation_checkpointing import Recomputation
from lit_cp.parallel.options import Keep
from tests.simulated.cards import ROOT, on_cards, simulate

pytestmark = pytest.mark.slow
LAYERS, WIDTH, LONGEST = 3, 96, 544  # a layer's input is far from a power of two


def gradients(keep, device):
    """Of passes of several lengths: some are alive together, one runs backward twice, and one never does."""
    torch.manual_seed(0)
    layers, recomputation = [nn.Linear(WIDTH, WIDTH, device=device) for _ in range(LAYERS)], Recomputation(device)

    def loss(tokens):
        x = torch.randn(tokens, WIDTH, device=device)
        for layer in layers:
            x = recomputation(keep, layer, x).tanh()
        return x.square().sum()

    loss(LONGEST).backward()
    loss(300)
    first, second = loss(130), loss(77)
    first.backward(retain_graph=True)
    second.backward()
    (first + loss(401)).backward()
    return [layer.weight.grad.cpu() for layer in layers]


def check_pinned_memory():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", device_id=device)
    with simulator.measure() as offloading:
        found = gradients(Keep.ON_HOST, device)
    torch.testing.assert_close(found, gradients(Keep.ALL, device))
    assert offloading.held_pinned_bytes == pytest.approx(LAYERS * LONGEST * WIDTH * 4, rel=0.02)

    values, snapshots = torch.randn(LONGEST, WIDTH), Snapshots(device)
    sharded = distribute_tensor(values.to(device), init_device_mesh("cuda", (1,)), [Shard(0)])
    contents = {"sharded": sharded, "transposed": values.to(device).T, "on the host": values}
    gc.collect()
    with simulator.measure() as saving:
        snapshots.reserve([sharded], ranks=1)
        for _ in range(2):
            copies = snapshots.take(contents, ranks=1)()
            assert torch.equal(copies["sharded"].to_local(), values) and torch.equal(copies["transposed"], values.T)
            assert torch.equal(copies["on the host"], values) and copies["on the host"] is not values
            snapshots.release()
    assert saving.held_pinned_bytes == 2 * values.nbytes  # and the arena has gone with its model
    dist.destroy_process_group()


def test_offload_and_background_saves_pin_what_they_copy_and_no_more():
    on_cards(1, check_pinned_memory)


def test_the_estimate_is_within_a_tenth_of_the_peak_and_of_the_pinned_bytes(tmp_path):
    cases = ["ring", "tensor, checkpointing", "Ulysses, offload and cpu_offload"]
    run = simulate("--sms", 8, 2, ROOT / "scripts" / "simulated_memory.py", tmp_path / "found.json", 50_000, *cases)
    assert run.returncode == 0, run.stdout
    found = json.loads((tmp_path / "found.json").read_text())
    assert list(found) == cases
    for name, (measured, estimated) in found.items():
        assert estimated["device"] == pytest.approx(measured["device"], rel=0.1), name
        # Without offload, only a few index tables pass through pinned memory.
        assert estimated["pinned"] == pytest.approx(measured["pinned"], rel=0.1, abs=1e6), name
