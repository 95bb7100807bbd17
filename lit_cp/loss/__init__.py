"""Losses and per-token values from a language model's head, computed in tiles so that full logits never exist."""
