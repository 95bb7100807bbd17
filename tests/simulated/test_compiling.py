"""With `--compile-kernels`, fusion's graphs go through Inductor and Triton as they would for an H100."""

import re

import pytest

from tests.cli.commands import column
from tests.simulated.cards import FALLBACKS, simulate


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_main_jobs_fused_kernels_build_for_sm_90(tmp_path):
    job = ["--data.seq_len=256", "--trainer.max_steps=4", "--trainer.limit_val_batches=0"]
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    run = simulate(
        "--compile-kernels", 1, "-m", "lit_cp", "fit", *job, f"--trainer.default_root_dir={tmp_path}", **cache
    )
    assert run.returncode == 0 and not any(words in run.stdout for words in FALLBACKS), run.stdout
    kernels = " ".join(re.findall(r"built (\w+) for sm_90", run.stdout))
    assert all(operator in kernels for operator in ("rsqrt", "silu", "softmax")), kernels
    assert column(tmp_path)[-1] < column(tmp_path)[0]
