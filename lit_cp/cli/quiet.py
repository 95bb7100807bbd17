"""Silence Lightning's advice that does not apply here, and deprecations that a user cannot act on."""

import logging
import os
import warnings

_NOISE = (
    ".*does not have many workers", ".*exists and is not empty", ".*It is recommended to use `self.log",
    ".*The `srun` command is available", ".*Total length of `list` across ranks is zero", ".*LeafSpec",
    ".*set_vital", ".*Using `DistributedSampler`", ".*LightningCLI's args parameter", ".*module.s. in eval mode",
)  # fmt: skip


def quieten() -> None:
    """Filter those warnings and Lightning's info messages, for the rest of the process."""
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
