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
  steps: 200
  global_batch_size: 2
  micro_batch_size: 2
  lr: 3.0e-4
  # At a higher rate, or with less warm-up, the loss can spike and cost a few points.
  warmup_steps: 30
  min_lr_ratio: 0.02
