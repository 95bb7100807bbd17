# Chats with images and video frames, on a vision-language model whose vision encoder stays as it is. Add --data.path.
# Qwen's processor needs torchvision, which lit_cp's extra `vision` installs.
model:
  name: Qwen/Qwen3-VL-2B-Instruct
  lr: 1.0e-5
  freeze_tower: true
data:
  seq_len: 16384
trainer:
  default_root_dir: runs/vision
  accumulate_grad_batches: 4
