"""Attention, merging and FP8 conversion on one device."""
