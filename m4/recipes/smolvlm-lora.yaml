# LoRA on a published model: SmolVLM learns the captions of Tux Paint's stamps, from examples/sample-data.
model:
  pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
  max_tiles_per_side: 1
  lora: {rank: 8, alpha: 16}
  freeze_connector: true
data:
  pack_len: 320
  train:
    - path: data/stamps/shards/0000[1-9].tar
  validation:
    - path: data/stamps/shards/00000.tar
  validation_documents: 12
train:
  output_dir: runs/smolvlm-lora
  steps: 12
  global_batch_size: 1
  lr: 5.0e-4
  warmup_steps: 1
  validate_every: 4
  validation_samples: 0
  feature_cache: runs/features
