"""Parallelism applied to an unmodified model, from outside."""
