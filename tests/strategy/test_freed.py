"""A step leaves no tensor behind, and a finished run can be freed, so that folds and sweeps fit in one process."""

import gc
import weakref
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lit_cp
from lit_cp.parallel import fusion
from tests import ranks
from tests.models.plain_models import Language
from tests.models.test_experts import BALANCED, mixture
from tests.models.test_hybrids import hybrid, trainable
from tests.training import Module, PoolEnvironment, samples, tiny, trainer, with_lora

slow = partial(pytest.param, marks=pytest.mark.slow)


def adapted():
    return with_lora(tiny())


class Scaled(Module):
    """It has a parameter that FSDP cannot shard, and a penalty whose gradient does not come through FSDP."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.model.lm_head.weight.register_hook(self.halved)

    def halved(self, gradient):
        return gradient / 2

    def loss(self, batch):
        return self.scale * super().loss(batch) + self.model.lm_head.weight.square().mean()


class Sampling(Module):
    def loss(self, batch):
        ids = self.model.generate(batch["input_ids"], max_new_tokens=2, min_new_tokens=2, use_cache=True)
        return -lit_cp.token_log_probs(self.model(ids), ids).mean()


class ReadsOutputs(Module):
    def loss(self, batch):
        output = self.model(**batch, output_hidden_states=True)
        return output.logits.square().mean() + output.hidden_states[1].square().mean()


class SharesPrefix(Module):
    def loss(self, batch):
        ids = batch["input_ids"].repeat(2, 1)
        ids[1, -4:] = 3
        return self.model(ids, labels=ids).loss


RUNS = [
    pytest.param(Module, {}, id="context"),
    pytest.param(Scaled, {"tensor_parallel_size": 2}, id="tensor, with hooks"),
    pytest.param(Language, {"activation_checkpointing": True}, id="plain"),
    slow(partial(Module, adapted), {"activation_checkpointing": True, "tile_size": 5}, id="LoRA in tiles"),
    slow(Module, {"activation_checkpointing": "keep_attention", "activation_offload": True}, id="offload"),
    slow(Module, {"activation_checkpointing": "auto", "data_parallel_size": 2}, id="data"),
    slow(mixture(**BALANCED), {"expert_parallel_size": 2}, id="experts"),
    slow(hybrid("qwen3_5"), {}, id="hybrid"),
    slow(Sampling, {}, id="generation"),
    slow(ReadsOutputs, {}, id="whole outputs"),
    slow(Module, {"fuse": True, "activation_checkpointing": True}, id="fused"),
    slow(Module, {"fuse": True, "tile_size": 5, "tensor_parallel_size": 2}, id="fused in tiles"),
    slow(partial(Module, partial(trainable, "deepseek_v32")), {}, id="sparse"),
    slow(SharesPrefix, {"share_prefixes": True}, id="shared prefix"),
]


def live_tensors():
    return sum(issubclass(type(x), torch.Tensor) for x in gc.get_objects())


class CountsTensors(L.Callback):
    def __init__(self, counts):
        self.counts = counts

    def on_train_batch_start(self, trainer, module, batch, index):
        if index in (3, 6):
            self.counts.append(live_tensors())


def fit_and_drop(make, strategy):
    """The tensors at two steps with no garbage collection between, and the parts that outlive the run."""
    module, counts = make(), []
    run = trainer(strategy, callbacks=[CountsTensors(counts)], max_steps=7)
    gc.disable()  # a cycle would hold a step's activations for as long as the collector pleases
    try:
        with mock.patch.object(fusion, "BACKEND", "aot_eager"):
            run.fit(module, DataLoader(samples(14), 1))
    finally:
        gc.enable()
    parts = [weakref.ref(x) for x in (run, *module.modules(), *module.parameters())]
    del run, module
    return counts, alive(parts)


def alive(parts):
    gc.collect()
    return [type(part()).__name__ for part in parts if part() is not None]


@pytest.mark.parametrize(("make", "strategy"), RUNS)
def test_steps_leave_no_tensors_and_a_finished_run_is_freed(make, strategy):
    for (earlier, later), left in ranks.run(2, fit_and_drop, make, strategy):
        assert later <= earlier and not left


def step_in_fabric_and_drop():
    strategy = lit_cp.FabricContextParallelStrategy()
    fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=dist.get_world_size(), plugins=[PoolEnvironment()])
    fabric.launch()
    model = tiny()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    fabric.backward(model(**next(iter(DataLoader(samples(2), 2)))).loss)
    optimizer.step()
    parts = [weakref.ref(x) for x in (optimizer, *model.modules(), *model.parameters())]
    del model, optimizer
    return alive(parts), fabric.world_size


def test_a_model_is_freed_while_its_fabric_lives_on():
    assert ranks.run(2, step_in_fabric_and_drop) == [([], 2)] * 2
