"""With fuse=True, weights after SGD steps equal a plain loop's, and what fails to fuse trains plain.

The default suite traces the graphs and runs them as they are, since Inductor takes a minute for each.
"""

import re
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

from lit_cp.parallel import fusion, shortening
from tests import ranks
from tests.models.test_families import FAMILIES
from tests.strategy.test_training import Own, lora, relative_update_error
from tests.training import Module, assert_same_weights, local, module_of, one_process, samples, tiny, trainer, weights

slow = partial(pytest.param, marks=pytest.mark.slow)
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def fit_fused(make, data, strategy, backend="aot_eager", batch_size=2, short=6, **settings):
    """The weights, the code of each graph that was compiled, and the warnings about fusion.

    The check cuts a call to `short` tokens a rank, so that these small batches are long to it.
    """
    counter, module = CompileCounterWithBackend(backend), make()
    with (
        mock.patch.object(fusion, "BACKEND", counter),
        mock.patch.object(shortening, "SHORT", short),
        mock.patch.object(fusion, "difference", wraps=fusion.difference) as compared,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        trainer({"fuse": True} | strategy, **settings).fit(module, DataLoader(data, batch_size))
    # With two rows, or with a filler token.
    assert all(given.args[2].tokens <= 2 * short for given in compared.call_args_list)
    said = [str(warning.message) for warning in caught if re.search("without fusion|not fused", str(warning.message))]
    return weights(module), [graph.code for graph in counter.graphs], said


def assert_trains_fused(size, make=Module, data=None, backend="aot_eager", **strategy):
    data = data or samples(form="packed")
    found, graphs, said = zip(*ranks.run(size, fit_fused, make, data, strategy, backend, timeout=380))
    assert not any(said), said
    assert all(any("lit_cp.attention" in code for code in own) for own in graphs)
    assert_same_weights(found, one_process(make, data))
    return graphs[0]


def of_many_lengths():
    return [sample for length in (37, 24, 61, 8, 32) for sample in samples(2, length, "packed")]


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_one_graph_serves_every_layer_length_and_set_of_documents(backend):
    options = {"ulysses_size": 2, "activation_checkpointing": "keep_attention", "tile_size": None}
    layer, _loss = assert_trains_fused(2, module_of(num_hidden_layers=3), of_many_lengths(), backend, **options)
    assert all(name in layer for name in ("rsqrt", "lit_cp.attention", "silu"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_with_tiles_each_part_is_one_graph(backend):
    options = {"ulysses_size": 1, "activation_offload": True, "tile_size": 7}
    _norm, _attention, _mlp, _loss = assert_trains_fused(2, Module, of_many_lengths(), backend, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "strategy"),
    [
        (2, {"ulysses_size": 1}),
        (4, {"ulysses_size": 2, "activation_checkpointing": True}),
        (3, {"activation_checkpointing": "auto", "activation_memory": 2e-4}),
        (2, {"cpu_offload": True, "activation_checkpointing": "keep_attention", "activation_offload": True}),
        exhaustive(4, {"tensor_parallel_size": 2}),
        (2, {"tensor_parallel_size": 2, "sequence_parallel": False}),
        (2, {"tensor_parallel_size": 2, "activation_checkpointing": True, "tile_size": 9}),
    ],
    ids=str,
)
def test_every_mode(size, strategy):
    assert_trains_fused(size, **strategy)


@pytest.mark.exhaustive
def test_data_ranks_with_accumulation():
    strategy, data = {"context_parallel_size": 2}, samples(12)
    results = ranks.run(4, fit_fused, Module, data, strategy, batch_size=1, accumulate_grad_batches=2)
    assert_same_weights([found for found, _, _ in results], one_process(Module, data, accumulate=2))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", exhaustive("inductor")])
def test_lora_under_tensor_parallelism(backend):
    assert_trains_fused(2, partial(Module, lora), backend=backend, tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3", *map(exhaustive, ("phi3", "gpt_oss", "mixtral"))])
def test_families(family):
    ring = {"ulysses_size": 1} if family == "deepseek_v3" else {}  # which sends its latents
    assert_trains_fused(2, module_of(family, **FAMILIES[family]), samples(form="left"), **ring)


@pytest.mark.slow
def test_experts_that_are_shared_out():
    assert_trains_fused(2, module_of("mixtral", **FAMILIES["mixtral"]), expert_parallel_size=2)


@pytest.mark.slow
def test_padding_and_filler_tokens_need_no_graph_of_their_own_for_the_check():
    data = samples(2, 36, "left")  # with the slot before the padded row, an odd number of tokens
    data[0]["attention_mask"][-1], data[0]["labels"][-1] = 0, -100
    _layer, _loss = assert_trains_fused(2, data=data, tensor_parallel_size=2)


@pytest.mark.slow
def test_own_blocks():
    (_block,) = assert_trains_fused(2, Own, samples())


@pytest.mark.slow
def test_fewer_tokens_than_ranks():
    data = samples(2, length=1 + 1) + samples(4)
    assert_trains_fused(3, data=data)


@pytest.mark.slow
def test_dropout_draws_what_the_plain_code_draws():
    make, options = partial(Module, partial(lora, lora_dropout=0.3)), {"activation_checkpointing": True}
    fused, plain = (ranks.run(2, fit_fused, make, samples(), options | {"fuse": on})[0] for on in (True, False))
    assert fused[1] and not fused[2]
    assert_same_weights([fused[0]], plain[0])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [exhaustive({}), {"gather_bf16": True}], ids=str)
def test_bf16_mixed_is_as_near_to_fp32_as_one_device_is(strategy):
    exact, start = one_process(Module, samples()), Module().state_dict()
    one_device = relative_update_error(one_process(Module, samples(), autocast=True), exact, start)
    found, _, said = ranks.run(1, fit_fused, Module, samples(), strategy, "inductor", precision="bf16-mixed")[0]
    assert not said and 0 < relative_update_error(found, exact, start) < 2.5 * one_device


def all_reduces_in_a_fused_step():
    module, batch = Module(), next(iter(DataLoader(samples(), 2)))
    with mock.patch.object(fusion, "BACKEND", "aot_eager"):
        trainer({"tensor_parallel_size": 2, "sequence_parallel": False, "fuse": True}, max_steps=1).fit(
            module, DataLoader(samples(), 2)
        )
    with torch.profiler.profile(record_shapes=True) as profile:
        module.loss(batch).backward()
    return sum(e.name == "gloo:all_reduce" and e.input_shapes == [[1, 74, 32]] for e in profile.events())


@pytest.mark.slow
def test_tensor_parallelism_still_makes_four_all_reduces_a_layer():
    assert ranks.run(2, all_reduces_in_a_fused_step) == [4 * 2] * 2


def failing(graph, inputs):
    if dist.get_rank() == 1:
        raise RuntimeError("no compiler here")
    return graph


def wrong_in_backward(graph, inputs):
    def run(*args):
        first, *rest = graph(*args)
        is_spoilt = dist.get_rank() == 1 and first.requires_grad
        return first + 0.01 * (first - first.detach()) if is_spoilt else first, *rest

    return run


def failing_after_its_collectives(graph, inputs):
    """As a backward kernel would that is built at its first launch."""

    def launch(gradient):
        assert dist.get_rank() == 0, "no such kernel"

    def run(*args):
        for x in args:
            if isinstance(x, torch.Tensor) and x.requires_grad and x.ndim == 3:
                x.register_hook(launch)
        return graph(*args)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "cause", "strategy", "short"),
    [
        (failing, "no compiler here", {}, 6),
        (wrong_in_backward, "gradient of", {}, 6),
        (wrong_in_backward, "gradient of", {}, shortening.SHORT),
        (wrong_in_backward, "gradient of", {"tile_size": 9, "activation_checkpointing": "auto"}, 6),
        (failing_after_its_collectives, "no such kernel", {"activation_checkpointing": True}, 6),
        (failing_after_its_collectives, "no such kernel", {"tensor_parallel_size": 2}, 6),
    ],
)
def test_a_compiler_that_fails_or_errs_on_one_rank_leaves_all_plain_with_one_warning(backend, cause, strategy, short):
    found, _, said = zip(*ranks.run(2, fit_fused, Module, samples(), strategy, backend, short=short))
    assert_same_weights(found, one_process(Module, samples()))
    assert len(said[0]) == 1 and cause in said[0][0] and not said[1]


class Distilled(Module):
    """A hook collects what the loss needs, so one call more or less would change the gradient."""

    def __init__(self):
        super().__init__(tiny)
        self.seen = []
        self.model.model.layers[0].mlp.act_fn.register_forward_hook(local(lambda *hooked: self.seen.append(hooked[2])))

    def loss(self, batch):
        self.seen.clear()
        return self.model(**batch).loss + sum(x.square().mean() for x in self.seen)


@pytest.mark.slow
def test_a_users_hook_inside_a_layer_is_called_once_a_step():
    make = Distilled
    found, graphs, said = ranks.run(1, fit_fused, make, samples(), {"activation_checkpointing": "auto"}, "eager")[0]
    assert graphs and not said and sum("silu" in code for code in graphs) == 1  # the other layer's
    assert_same_weights([found], one_process(make, samples()))
