model:
  lr: 0.01
  warmup_steps: 1
  overrides: {hidden_size: 8, intermediate_size: 8, head_dim: 4, num_attention_heads: 2, num_hidden_layers: 1, eos_token_id: 0}
data: {path: chats.jsonl, seq_len: 64, val_fraction: 0}
trainer: {max_steps: 4, accelerator: cpu, enable_progress_bar: false}
