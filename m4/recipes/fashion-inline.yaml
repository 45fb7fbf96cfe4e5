# Captions for Fashion-MNIST, with both backbones frozen. `make data/fashion` builds the data.
model:
  language_model_name: HuggingFaceTB/SmolLM2-135M
  vision_model_name: facebook/dinov2-small
  image_size: 112
  fusion: inline
  resampler_n_latents: 4
  resampler_depth: 1
data:
  seq_len: 128
  train:
    - path: data/fashion/train
train:
  output_dir: runs/fashion-inline
  steps: 240
  global_batch_size: 2
  micro_batch_size: 2
  lr: 7.0e-4
  min_lr_ratio: 0.02
