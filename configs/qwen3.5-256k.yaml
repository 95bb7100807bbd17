# Qwen3.5-9B, a hybrid, at 256K tokens on 8 H100s. Install lit_cp's extra `hybrid` for its kernels.
# ESTIMATED, NOT YET RUN: it is sized by
#   lit-cp estimate MODEL --devices 8 --seq-len 262144 --gather-bf16
# and takes what memory that leaves to recompute fewer layers. Add --data.path.
model:
  name: Qwen/Qwen3.5-9B
data:
  seq_len: 262144
trainer:
  devices: 8
  num_nodes: 1
  precision: bf16-mixed
  default_root_dir: runs/qwen3.5-256k
  strategy:
    class_path: lit_cp.ContextParallelStrategy
    init_args:
      context_parallel_size: 8
      ulysses_size: 4
      activation_checkpointing: auto
      gather_bf16: true
