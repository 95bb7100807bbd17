"""What is applied to a model: FSDP, tensor, sequence and expert parallelism, checkpointing, fusion and tiling."""
