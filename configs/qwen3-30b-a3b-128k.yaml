# Qwen3-30B-A3B at 128K tokens on 8 H100s. ESTIMATED, NOT YET RUN: it is sized by
#   lit-cp estimate MODEL --devices 8 --seq-len 131072 --gather-bf16
# and takes what memory that leaves to recompute fewer layers. Add --data.path.
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
data:
  seq_len: 131072
trainer:
  devices: 8
  num_nodes: 1
  precision: bf16-mixed
  default_root_dir: runs/qwen3-30b-a3b-128k
  strategy:
    class_path: lit_cp.ContextParallelStrategy
    init_args:
      context_parallel_size: 8
      ulysses_size: 1
      expert_parallel_size: 8
      activation_checkpointing: auto
      gather_bf16: true
