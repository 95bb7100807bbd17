# What `lit-cp fit` does with no arguments: a tiny Llama on Python's reference text, with no download.
data:
  seq_len: 4096
trainer:
  default_root_dir: runs/lit-cp
  strategy:
    class_path: lit_cp.ContextParallelStrategy
    init_args:
      context_parallel_size: auto
      tensor_parallel_size: 1
      ulysses_size: auto
