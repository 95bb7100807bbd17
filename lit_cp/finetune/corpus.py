"""Names of `lit_cp.finetune.data` that are also imported from here."""

from lit_cp.finetune.data.corpus import CACHE_VERSION, Corpus
from lit_cp.finetune.data.summary import Summary

__all__ = ["CACHE_VERSION", "Corpus", "Summary"]
