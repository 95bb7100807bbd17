# Llama 3.1 8B at 1M tokens on 32 H100s. NOT YET RUN: it is sized by
#   lit-cp estimate MODEL --devices 32 --seq-len 1048576 --gather-bf16
# and takes what memory that leaves to recompute fewer layers. Add --data.path.
model:
  name: meta-llama/Llama-3.1-8B
  overrides:
    max_position_embeddings: 1048576
    rope_parameters:
      factor: 64.0  # the model's own scaling, which is 8 for 128K
data:
  seq_len: 1048576
trainer:
  devices: 8
  num_nodes: 4
  precision: bf16-mixed
  default_root_dir: runs/8b-1m
  strategy:
    class_path: lit_cp.ContextParallelStrategy
    init_args:
      context_parallel_size: 32
      ulysses_size: 8
      activation_checkpointing: auto
      gather_bf16: true
