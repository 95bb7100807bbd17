"""Sharded parameters stay the user's objects, and act as whole tensors, wherever a script meets them."""

import copy
import io
import math
import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import lit_cp
from lit_cp.models.parallelize import parallelized
from lit_cp.parallel.parameters import operators
from tests import ranks
from tests.strategy.habits import FIXED_BATCH, MODELS, Plain, Script, compose, fit_script, run_script
from tests.training import PoolEnvironment, samples, tiny, trainer

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def assert_exact(size, function, strategy, *args):
    expected = function(None, *args)
    for found in ranks.run(size, function, strategy, *args):
        close(found, expected)


def make_fabric(strategy):
    if strategy is None:
        return L.Fabric(accelerator="cpu", devices=1)
    fabric = L.Fabric(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=lit_cp.FabricContextParallelStrategy(check_model=False, timeout=60, **strategy),
        plugins=[PoolEnvironment()],
    )
    fabric.launch()
    return fabric


# Operators. Each takes a matrix, and may change it.


def assign(index, value):
    return lambda x: x.__setitem__(index, value(x) if callable(value) else value)


OPERATIONS = [
    *(torch.sum, torch.mean, torch.max, torch.min, torch.norm, torch.std, torch.median, torch.argmax),
    *(partial(torch.norm, p=order) for order in (0, 0.5, 1, 3, math.inf, -math.inf, "nuc")),
    *(partial(torch.sum, dim=dims, keepdim=True) for dims in (0, 1, (0, 1))),
    lambda x: (
        (x > 0).sum(),
        (x > 9).any(),
        (x < 9).all(),
        (x > 0).max(),
        x.long().min(),
        x.bfloat16().sum().float() // 1,
    ),
    lambda x: (x.max(1).values, x.amax((0, 1)), torch.maximum(x, x.flip(0)), x.sum(dtype=torch.float64)),
    lambda x: (x.T, x[-1], x[:, 1::2], x.view(-1)[3:9], x.chunk(2)[0], x.unbind(1)[2], x.view(torch.int32) > 0),
    lambda x: (x + x[0], x * torch.arange(x.shape[1]), x[None] + torch.ones(2, 1, 1), torch.where(x > 0, x, 0.5)),
    lambda x: (x @ x.T, torch.cat([x, x]), torch.stack([x, 2 * x]), x[torch.tensor([0, 0])], x[x > 0], x.tolist()),
    lambda x: (torch.equal(x, x.clone()), torch.allclose(x, x + 1), len(x), x.numel(), x.new_ones(2), str(x > 0)),
    lambda x: (torch.randn_like(x), torch.rand_like(x), F.dropout(x), torch.bernoulli(x.sigmoid()), torch.rand(1)),
    lambda x: (torch._foreach_norm([x, 2 * x, torch.ones(3)]), torch._foreach_mul([x, torch.ones(3)], 2.0)),
    lambda x: (copy.deepcopy(x), x.half().float().numpy().tolist(), x.double().cumsum(0), torch.frexp(x)[1]),
    *(assign(index, 0.5) for index in (0, slice(-2, None), (slice(None), 1), ..., [0, -1])),
    assign(slice(None), lambda x: x.flip(1)),
    lambda x: x.__setitem__(x < 0, 0),
    lambda x: x.normal_().T[1:].uniform_(),
    lambda x: x.fill_diagonal_(1).renorm_(2, 0, 0.1).index_add_(0, torch.tensor([0]), torch.ones(1, x.shape[1])),
    lambda x: torch.mul(x, x[0].clone(), out=x),
    lambda x: x.addmm_(x.clone(), torch.eye(x.shape[1])),
    lambda x: torch._foreach_add_([x, torch.zeros(x.shape)], [torch.ones(x.shape), x.clone()]),
    lambda x: nn.init.kaiming_uniform_(x),
]


def operate(strategy):
    """On a weight that is split by rows, one that tensor parallelism splits each way, and one with an empty shard."""
    model = Plain()
    model.one_row = nn.Parameter(torch.randn(1, 4))
    make_fabric(strategy).setup_module(model)
    results = []
    for weight in (model.head.weight, model.blocks[0].mlp[0].weight, model.blocks[0].mlp[2].weight, model.one_row):
        start = weight.data.clone()
        for index, operation in enumerate(OPERATIONS):
            torch.manual_seed(index)
            result = operation(weight.data)
            torch.save([result, weight.data], file := io.BytesIO())
            file.seek(0)
            results.append(torch.utils._pytree.tree_map_only(str, lambda text: list(text.encode()), torch.load(file)))
            weight.data.copy_(start)
    return results


@pytest.mark.parametrize(
    ("size", "strategy"), [(3, {}), pytest.param(4, {"tensor_parallel_size": 2}, marks=pytest.mark.slow)]
)
def test_operations_give_what_they_give_on_a_whole_tensor(size, strategy):
    assert_exact(size, operate, strategy)


# Fabric


def fabric_loop(strategy):
    fabric, model = make_fabric(strategy), Plain()
    listed, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)
    model.scale.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model.head.weight.register_hook(lambda gradient: gradient / gradient.norm())
    wrapped = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(optimizer)
    assert all(ours is theirs for ours, theirs in zip(listed, model.parameters(), strict=True))
    norms = []
    for batch in DataLoader(samples(6, 12), 2):
        loss = wrapped(**batch) + 0.01 * sum(p.square().sum() for p in listed)
        fabric.backward(loss + F.linear(model.embed.weight[:3], model.head.weight).square().mean())
        norms.append(torch.nn.utils.clip_grad_norm_(listed, 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
        listed[1].data[:5] *= 0.5
    model.double()
    return model.state_dict(), norms


@pytest.mark.parametrize("strategy", [{}, {"tensor_parallel_size": 2}])
def test_a_fabric_loop_keeps_its_optimizer_list_and_hooks(strategy):
    assert_exact(2, fabric_loop, strategy)


def check_refusals_under_fabric():
    fabric, model = make_fabric({"tensor_parallel_size": 2}), Plain()
    wrapped, linear = fabric.setup_module(model), model.blocks[0].mlp[0]
    with torch.no_grad():
        wrapped(**FIXED_BATCH)
        with pytest.raises(ValueError, match="already sharded"):
            fabric.setup_module(nn.ParameterList([model.head.weight]))
        with pytest.raises(ValueError, match="data` of shape"):
            linear.weight.data = torch.zeros(3)
        with pytest.raises(ValueError, match="would change the shape"):
            linear.weight.data.t_()
        with pytest.raises(ValueError, match="read-only"):
            linear.weight.data.numpy()[0] = 0
        for use, kind, message in (
            (lambda: linear.weight.norm().item(), ValueError, "one rank's slice of a weight"),
            (lambda: torch.ones(2, 10) @ linear.weight.T, RuntimeError, "lit_cp: inside a module's forward"),
        ):
            hook = linear.register_forward_hook(lambda *_, use=use: use())
            with pytest.raises(kind, match=message):
                wrapped(**FIXED_BATCH)
            hook.remove()
            parallelized(model).fsdp_root.abandon_step()
        model.double()
        with pytest.raises(ValueError, match="has been cast"):
            wrapped(**FIXED_BATCH)


def test_what_cannot_act_whole_is_refused_with_its_cause():
    ranks.run(2, check_refusals_under_fabric)


# Other ways to shard and to run


class ShardsByItself:
    def configure_model(self):
        if isinstance(self.trainer.strategy, lit_cp.ContextParallelStrategy):
            fully_shard(self.model.blocks[0], mesh=self.device_mesh["data_parallel"])


class Compiles:
    def prepare(self):
        super().prepare()
        self.loss = torch.compile(self.loss, backend="eager")


def with_mixin(strategy, mixin):
    kind = type("Mixed", (mixin, compose(["OptimizerFromInit", "WeightPenalty", "WritesBeforeTheForwardPass"])), {})
    return fit_script(kind(Plain), strategy)


@pytest.mark.parametrize("mixin", [ShardsByItself, pytest.param(Compiles, marks=pytest.mark.slow)])
def test_parameters_keep_their_identity_under_the_scripts_own_sharding_and_compiling(mixin):
    assert_exact(2, with_mixin, {}, mixin)


def from_files(strategy, folder):
    """The strategy reads a model on the meta device by shards. One device reads it whole."""

    def build():
        if strategy is None:
            return transformers.AutoModelForCausalLM.from_pretrained(folder).train()
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))

    habits = ["GroupsByIdentityAndAttribute", "AverageInACallback", "LateHooks", "WritesToRows", "WeightPenalty"]
    return fit_script(compose(habits)(build), strategy)


def test_the_parameters_of_a_model_on_the_meta_device_keep_their_identity(tmp_path):
    MODELS["tied"]().save_pretrained(tmp_path)
    assert_exact(2, from_files, {"cpu_offload": True}, tmp_path)


def for_some_parameters(strategy):
    return run_script(["BackwardForSomeParameters"], "tied", strategy)


def test_gradients_for_chosen_parameters_reach_those_that_tiles_recompute_with():
    assert_exact(2, for_some_parameters, {"activation_checkpointing": True, "tile_size": 4})


class ValidatesWithWeights(Script):
    def validation_step(self, batch, index):
        if index == 0:
            self.seen.append(F.normalize(self.model.head.weight).sum() + self.inner.weight.norm())


def validate_unevenly(strategy):
    module = ValidatesWithWeights(Plain)
    batches = iter([FIXED_BATCH] * (1 if strategy is None else 1 + dist.get_rank()))
    run = L.Trainer(accelerator="cpu", logger=False) if strategy is None else trainer(strategy)
    run.validate(module, batches, verbose=False)
    return module.seen


def test_weights_are_read_while_data_ranks_evaluate_out_of_step():
    assert_exact(2, validate_unevenly, {"data_parallel_size": 2})


# Values that differ between ranks. Each change is given the module, and a number from the rank's own batch.

UNLIKE = {
    r"a tensor in add_\(\)": lambda module, own: module.inner.weight.data.add_(own.expand(10) / 1000),
    r"a number in div\(\)": lambda module, own: setattr(module.inner.weight, "grad", module.inner.weight.grad / own),
    r"a number in mul_\(\)": lambda module, own: module.first.weight.grad.mul_(own.item()),
    r"a number in zero_\(\)": lambda module, own: module.first.weight.data[int(own)].zero_(),
    "a tensor in an assignment": lambda module, own: setattr(module.inner.bias, "data", own.repeat(22)),
    ": model.scale is": lambda module, own: module.model.scale.data.copy_(own / 50),
    "the gradient of model.scale is": lambda module, own: module.model.scale.grad.mul_(own),
    "the optimizer's lr": lambda module, own: module.optimizers().param_groups[0].update(lr=own.item() / 500),
}


class ChangesByItsBatch(Script):
    def on_train_batch_start(self, batch, index):
        self.own = batch["input_ids"].float().mean()

    def on_before_optimizer_step(self, optimizer):
        self.change(self, self.all_gather(self.own).mean() if self.averages else self.own)


def change_by_batch(strategy, cause, averages=True):
    module = ChangesByItsBatch(Plain)
    module.change, module.averages = UNLIKE[cause], averages
    return fit_script(module, strategy)


def refuse_and_average(strategy, cause):
    if strategy is not None:
        with pytest.raises(ValueError, match=f"differ between data ranks.*{cause}.*all_gather"):
            change_by_batch(strategy, cause, averages=False)
    return change_by_batch(strategy, cause)


@pytest.mark.parametrize("cause", [pytest.param(cause, marks=pytest.mark.slow) for cause in UNLIKE])
def test_a_change_that_differs_between_data_ranks_is_refused_and_its_average_is_exact(cause):
    assert_exact(2, refuse_and_average, {"data_parallel_size": 2}, cause)


class ScalesUpToRounding(Script):
    def on_before_optimizer_step(self, optimizer):
        self.inner.weight.grad.mul_(0.5 + 1e-7 * self.global_rank)


def scale_up_to_rounding(strategy):
    return fit_script(ScalesUpToRounding(Plain), strategy)


def test_numbers_that_differ_by_rounding_pass():
    assert_exact(2, scale_up_to_rounding, {})


def draw_rows():
    model = Plain()
    make_fabric({"data_parallel_size": 2, "shard_size": 1}).setup_module(model)
    torch.manual_seed(dist.get_rank())
    model.head.weight.data[-3:].normal_()
    return model.head.weight.to_local().clone()


def test_rows_that_data_ranks_draw_from_their_own_streams_are_equal_on_all_replicas():
    assert torch.equal(*ranks.run(2, draw_rows))


# Memory that is shared from before set-up


def train_on_flat_buffers(strategy):
    fabric, model = make_fabric(strategy), Plain()
    first, second = (block.qkv.weight for block in model.blocks)
    second.data = first.data
    weights = [model.head.weight, model.blocks[0].mlp[0].weight]
    flat = torch.nn.utils.parameters_to_vector(weights).detach()
    torch.nn.utils.vector_to_parameters(flat, weights)
    gradients = torch.zeros_like(flat)
    for weight, part in zip(weights, gradients.split([x.numel() for x in weights])):
        weight.grad = part.view_as(weight)
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.2))
    seen = []
    for batch in DataLoader(samples(6, 12), 2):
        fabric.backward(wrapped(**batch))
        gradients.mul_(3)
        fabric.clip_gradients(wrapped, optimizer, max_norm=0.5)
        optimizer.step()
        seen += [flat.clone(), gradients.clone()]
        flat.mul_(0.9)
        optimizer.zero_grad(set_to_none=False)
    return model.state_dict(), seen


@pytest.mark.parametrize("strategy", [{}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow)])
def test_flat_buffers_and_ties_from_before_set_up_go_on_sharing_memory(strategy):
    assert_exact(2, train_on_flat_buffers, strategy)


class TrainsOneTensorTwice(Script):
    def on_train_start(self):
        self.shared = torch.zeros(30)
        for block in self.model.blocks:
            block.qkv.bias.data = self.shared


def check_trained_twice():
    with pytest.raises(ValueError, match="both have changed"):
        fit_script(TrainsOneTensorTwice(Plain), {})


def test_two_trained_parameters_on_one_plain_tensor_are_refused():
    ranks.run(2, check_trained_twice)


# A second dtype


class InDoubles(nn.Sequential):
    def forward(self, x):
        return super().forward(x.double()).float()


def with_doubles():
    model = Plain()
    model.blocks[0].mlp = InDoubles(*model.blocks[0].mlp).double()
    return model


def second_dtype(strategy):
    habits = ["OptimizerFromInit", "GradientHooks", "ReadsGradients", "WritesToRows", "MomentumInAHook"]
    module = compose([*habits, "WeightPenalty", "GradientNoise", "LoadsItsOwnState", "ClipsByItself"])(with_doubles)
    return fit_script(module, strategy)


@pytest.mark.parametrize(
    ("size", "strategy"),
    [
        (2, {"check_model": True}),
        pytest.param(4, {"activation_checkpointing": True}, marks=pytest.mark.slow),
        pytest.param(4, {"data_parallel_size": 2, "cpu_offload": True}, marks=pytest.mark.slow),
    ],
)
def test_a_weight_of_a_second_dtype_that_tensor_parallelism_splits_acts_whole(size, strategy):
    assert_exact(size, second_dtype, {"tensor_parallel_size": 2} | strategy)


# Costs


class ReadsAsTheDocsShow(Script):
    def on_before_optimizer_step(self, optimizer):
        gradient = self.inner.weight.grad
        assert gradient.norm().full_tensor().item() == pytest.approx(gradient.full_tensor().norm().item())


def check_costs():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_script(["WeightPenalty", "ClipsByItself", "MomentumInAHook", "GradientNoise"], "plain", {})
        fit_script(ReadsAsTheDocsShow(Plain), {})
        assert not [each for each in caught if "all-gathers it" in str(each.message)]
        run_script(["FlatVector"], "llama", {})
        assert len([each for each in caught if "all-gathers it" in str(each.message)]) == (dist.get_rank() == 0)
        assert not [each for each in caught if "still holds it" in str(each.message)]  # its vector is a temporary

    called = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "run", lambda operator, *_: called.append(operator))
        run = trainer({"check_model": False}, gradient_clip_val=0.1)
        module = Script(MODELS["llama"])
        module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters())
        run.fit(module, DataLoader(samples(3, 12)))
    assert not called


def test_only_gathering_is_warned_of_and_an_ordinary_step_runs_no_operator_of_ours():
    ranks.run(2, check_costs)


# Weights that a pass does not use


class Routed(nn.Module):
    """The first expert takes the tokens of one sample alone, and the last takes none."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(10, 10) for _ in range(3))

    def forward(self, x, is_first_sample):
        return x + self.experts[1](x) + (self.experts[0](x) if is_first_sample else 0)


class WithIdleExperts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(64, 10), nn.ModuleList(Routed() for _ in range(2))

    def forward(self, input_ids, labels):
        losses = []
        for row in input_ids.split(1):
            x = self.embed(row)
            for block in self.blocks:
                x = block(x, torch.equal(row[0], samples(1, 12)[0]["input_ids"]))
            losses.append(x.square().mean())
        return torch.stack(losses).mean()


class Decays(Script):
    def on_after_backward(self):
        self.seen.append([p.grad is None for p in self.parameters()])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, weight_decay=0.5)


def with_idle_weights(strategy, build):
    result = fit_script(Decays(build), strategy)
    assert any(result["seen"][-1])
    return result


def hybrid_with_an_unused_weight():
    model = tiny("recurrent_gemma", block_types=["recurrent", "attention"], lru_width=32, attention_window_size=64)
    model.model.layers[0].temporal_block.unused = nn.Parameter(torch.ones(4))
    return model


def test_an_expert_that_no_rank_has_used_has_no_gradient():
    assert_exact(2, with_idle_weights, {"data_parallel_size": 2}, WithIdleExperts)


def test_a_hybrids_unused_weight_has_no_gradient():
    assert_exact(2, with_idle_weights, {}, hybrid_with_an_unused_weight)


def check_other_modules():
    run_script([], "plain", {})
    linear = nn.Linear(2, 2)
    before, alias = linear.weight._version, linear.weight.data
    alias.zero_()
    linear.bias.data = torch.ones(3)
    assert linear.weight._version == before and linear.bias.shape == (3,)
    assert not torch.compile(lambda: linear.weight.data * 2, backend="eager", fullgraph=True)().any()


def test_the_guards_on_gathered_copies_leave_other_parameters_alone():
    ranks.run(1, check_other_modules)
