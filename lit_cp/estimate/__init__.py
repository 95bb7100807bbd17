"""Memory and time, without a GPU."""
