"""Causal language-model training from files to an exported model."""
