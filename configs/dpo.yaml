# Direct preference optimisation. Add --data.path with "chosen" and "rejected" columns.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 1.0e-6
  dpo_beta: 0.1
data:
  seq_len: 8192
  layout: pairs
trainer:
  default_root_dir: runs/dpo
  accumulate_grad_batches: 16
