"""The `lit-cp` commands."""
