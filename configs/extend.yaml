# Continued pre-training that takes a model from 8,192 to 32,768 positions with YaRN. The export keeps the scaling.
# Add --data.path with documents of that length, best mixed with short ones:
#   --data.path "[{path: books/, weight: 0.6}, {path: web.jsonl, weight: 0.4}]"
model:
  name: HuggingFaceTB/SmolLM2-135M
  lr: 2.0e-5
  overrides:
    max_position_embeddings: 32768
    rope_parameters:
      rope_type: yarn
      factor: 4.0
      original_max_position_embeddings: 8192
data:
  seq_len: 32768
trainer:
  default_root_dir: runs/extend
