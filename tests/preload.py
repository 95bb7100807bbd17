"""Imported once by the process that test ranks are forked from, so that each of them starts at once."""

import atexit
import gc
import importlib

for name in (
    "lit_cp.cli.fit",
    "lit_cp.cli.settings",
    "lit_cp.finetune.module",
    "lit_cp.models.hf.verify_sequence_parallel",
    "lit_cp.models.hf.verify_tensor_parallel",
    "lit_cp.strategy.fabric",
    "hypothesis",
    "peft",
    "pytest",
    "torch._dynamo.testing",
    "torch.distributed.checkpoint",
    "torchmetrics",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
gc.freeze()  # or each full collection in a rank would walk, and so copy, all that it shares with this process
atexit.register(gc.unfreeze)
