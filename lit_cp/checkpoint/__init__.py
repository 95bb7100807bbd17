"""Checkpoints: their formats and storage, and saving and loading them, with no training loop.

`manifest.py` defines the format. `state.py` turns a sharded module into a checkpoint's contents and back, `writing.py`
puts those on disk, all or nothing, and `finding.py` chooses and checks a checkpoint to read.
"""
