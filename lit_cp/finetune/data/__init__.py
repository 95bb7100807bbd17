"""The data pipeline for pre-training, SFT and DPO: from files to packed batches with a loss mask.

Each stage is an iterator over the one before, and `records.py` has the types that pass between them:

    sources.py, readers.py   a path to records                    (a new file format goes in `readers.READERS`)
    layouts.py               a record to examples with loss spans (a new set of columns goes in `layouts.LAYOUTS`)
    chats.py, template.py    the same, for a conversation
    tokens.py, vision.py     an example to token ids and a loss mask
    packing.py, corpus.py    documents to packed rows, cached on disk
    mixture.py, text_data.py rows to batches, in a resumable order
"""

from lit_cp.finetune.data.text_data import TextData

__all__ = ["TextData"]
