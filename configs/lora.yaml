# LoRA on every linear layer. `lit-cp export` merges it, or with --adapter writes it alone. Add --data.path.
model:
  name: HuggingFaceTB/SmolLM2-135M
  lr: 2.0e-4
  lora:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
data:
  seq_len: 8192
trainer:
  default_root_dir: runs/lora
