"""The strategies for Lightning's Trainer (`trainer.py`) and for Fabric (`fabric.py`).

`base.py` holds what the two share, `patches.py` lists what is replaced in Lightning, and `sync_points.py` explains how
a rank that goes its own way causes an error and not a hang.
"""
