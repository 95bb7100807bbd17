"""With fp32 products lowered to bf16, every probe still passes what is exact, and still sees a small fault."""

import warnings
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from lit_cp.parallel.dry_run import Call, difference
from tests import ranks
from tests.models.plain_models import Language
from tests.precision import lowered, rounding_products
from tests.training import Module, samples, trainer

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@pytest.mark.parametrize("way", ["medium", "everything tf32"])
def test_the_comparison_passes_the_same_product_in_another_order_and_sees_a_small_fault(way):
    x, a, b = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    compare = partial(difference, lambda x: x @ a @ b, call=Call(torch.nn.Identity(), (x.requires_grad_(),), {}))
    with lowered(way), rounding_products():
        assert compare(lambda x: x @ (a @ b)) is None
        assert "output 0 is off" in compare(lambda x: x @ a @ b * 1.0002)


def warnings_under_medium(make, strategy):
    with lowered("medium"), rounding_products(), warnings.catch_warnings(record=True, action="always") as caught:
        trainer(strategy, max_steps=1).fit(make(), DataLoader(samples(), 2))
        assert torch.get_float32_matmul_precision() == "medium"
    return [str(warning.message) for warning in caught if "lit_cp" in warning.filename]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "strategy"), [(Module, {"tensor_parallel_size": 2, "activation_checkpointing": True}), (Language, {})]
)
def test_no_model_is_refused_and_nothing_is_given_up(make, strategy):
    assert ranks.run(2, warnings_under_medium, make, strategy) == [[], []]
