"""Checkpoints: their formats and storage, and saving and loading them, with no training loop."""
