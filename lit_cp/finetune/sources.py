"""Names of `lit_cp.finetune.data` that are also imported from here."""

from lit_cp.finetune.data.readers import CHUNK, READERS
from lit_cp.finetune.data.records import DataError, Record, TextPart
from lit_cp.finetune.data.sources import Source

__all__ = ["CHUNK", "READERS", "DataError", "Record", "Source", "TextPart"]
