# Chat fine-tuning, with the loss on what the assistant generates: reasoning, text and tool calls.
# Add --data.path with chats: OpenAI, ShareGPT or Alpaca.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 2.0e-5
data:
  seq_len: 8192
trainer:
  default_root_dir: runs/chat
  accumulate_grad_batches: 4
