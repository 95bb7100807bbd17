import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import ranks

_cache = tempfile.TemporaryDirectory()  # so that tokenised corpora are neither reused nor left behind
os.environ["HF_DATASETS_CACHE"] = _cache.name
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--require-slurm", action="store_true", help="fail the SLURM tests where they would be skipped")


def pytest_collection_finish():
    gc.freeze()  # what imports made need not be walked again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_sessionfinish():
    ranks.stop()
    gc.unfreeze()
