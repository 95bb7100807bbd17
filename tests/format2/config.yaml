model: {name: base, lr: 0.05, warmup_steps: 1, lora: {r: 2, lora_alpha: 6}}
data: {path: chats.jsonl, seq_len: 64, val_fraction: 0}
trainer: {max_steps: 5, accelerator: cpu, enable_progress_bar: false}
