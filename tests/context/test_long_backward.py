"""What keeps attention's backward small at millions of tokens changes no gradient."""

from dataclasses import replace
from unittest import mock

import pytest
import transformers

from lit_cp.context import ring
from lit_cp.estimate.estimator import Estimator, Hardware
from lit_cp.parallel.options import Options
from tests import ranks
from tests.context.test_attention import check_every_split
from tests.oracle import Case


def check_one_kv_head_at_a_time():
    case = Case([37, 2, 90], heads=8, kv_heads=4)
    with mock.patch.object(ring, "_MOST_QUERY_BYTES", 0):
        check_every_split(case, replace(case, batch=2, sinks=True, value_dim=4, options={"window": 9}))


@pytest.mark.parametrize("size", [1, 2])
def test_one_kv_head_at_a_time_equals_dense_attention(size):
    ranks.run(size, check_one_kv_head_at_a_time)


@pytest.mark.slow
def test_llama_8b_fits_six_million_tokens_on_eight_h100s_by_estimate():
    config = transformers.LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8)
    estimator = Estimator(config, Hardware(8, 8, 85e9, 2e12, 1, 1, 1, 1), "bf16-mixed")
    options = Options(8, ulysses_size=8, activation_offload=True, cpu_offload=True, gather_bf16=True)
    assert estimator.load(estimator.estimate(options, 6_300_000)) <= 1
