"""Models that are not Hugging Face's text models: their description, and how their tokens are shared out."""

from lit_cp.models.plain.describe import bare_block, describe, describe_stacks

__all__ = ["bare_block", "describe", "describe_stacks"]
