"""A check computes in true fp32, and leaves the user's precision settings as they were."""

from contextlib import nullcontext

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from lit_cp.kernels.precision import full_precision, training_precision
from tests.precision import WAYS, is_lowered, lowered, rounding_products


def settings():
    """All that a user can read, through either interface. The older one raises where the newer has been used."""
    owners = (torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    found = [owner.fp32_precision for owner in owners]
    for read in (torch.get_float32_matmul_precision, lambda: cuda.matmul.allow_tf32, lambda: cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found


@pytest.mark.parametrize("way", WAYS)
def test_the_settings_are_as_they_were_even_after_an_error_and_still_follow_the_general_one(way):
    def history(check):
        with lowered(way):
            with pytest.raises(KeyError), check(), check():
                raise KeyError
            after = settings()
            torch.backends.fp32_precision = "ieee" if is_lowered() else "tf32"
            return after, settings()

    assert history(full_precision) == history(nullcontext)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("way", [way for way in WAYS if way != "default"])
def test_products_are_exact_in_a_check_and_rounded_in_training(way):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))

    def error():
        return (x @ x - x.double() @ x.double()).abs().max()

    with lowered(way), rounding_products():
        chosen = settings()
        with full_precision():
            assert torch.get_float32_matmul_precision() == "highest" and not cuda.matmul.allow_tf32
            with full_precision(), training_precision() as was_in_check:
                assert was_in_check and settings() == chosen and error() > 1e-3
            assert error() < 1e-4
        with training_precision() as was_in_check:
            assert not was_in_check and error() > 1e-3
