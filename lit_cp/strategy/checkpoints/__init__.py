"""Checkpoints: where they are kept, how they are written, checked and read, and resuming from them."""
