# Captions for Fashion-MNIST, with both backbones frozen. `make data/fashion` builds the data.
model:
  language_model_name: HuggingFaceTB/SmolLM2-135M
  vision_model_name: facebook/dinov2-small
  image_size: 112
  fusion: cross_attention
  cross_layer_interval: 5
  alpha_initializer: ones
  resampler_n_latents: 4
  resampler_depth: 1
data:
  seq_len: 96
  train:
    - path: data/fashion/train
train:
  output_dir: runs/fashion-cross-attention
  steps: 160
  global_batch_size: 2
  micro_batch_size: 2
  lr: 5.0e-4
  warmup_steps: 10
  min_lr_ratio: 0.02
