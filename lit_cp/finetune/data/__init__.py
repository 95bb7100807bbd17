"""From files to batches: sources and readers give records, layouts give examples, and a corpus holds them packed."""

from lit_cp.finetune.data.text_data import TextData

__all__ = ["TextData"]
