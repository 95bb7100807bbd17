"""Tensor and context parallelism for PyTorch Lightning, with one device's loss and gradients."""

from lit_cp.comm.collectives import all_to_all, all_to_all_async
from lit_cp.context.attention import attention, keep_attention
from lit_cp.context.group import ContextParallelGroup, Layout
from lit_cp.context.ulysses import ulysses
