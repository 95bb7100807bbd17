"""Models that are not Hugging Face's text models: their description, and how their tokens are shared out."""

from lit_cp.models.plain import attention as attention  # it and `rules` fill the table of operations
from lit_cp.models.plain.describe import bare_block, describe, describe_stacks
from lit_cp.models.plain.shard import shard_plain

__all__ = ["bare_block", "describe", "describe_stacks", "shard_plain"]
