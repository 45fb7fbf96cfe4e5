# Captions for Fashion-MNIST, with both backbones frozen. `make data/fashion` builds the data.
# The settings were chosen on data/fashion/validation.
model:
  language_model_name: HuggingFaceTB/SmolLM2-135M
  vision_model_name: facebook/dinov2-small
  image_size: 84
  image_fit: stretch # a crop would cut off sleeves and heels
  vision_feature_layer: -5 # the last four layers are not run
  drop_class_token: true
  pixel_shuffle_factor: 3 # 6 x 6 patches become 4 tokens
  fusion: cross_attention
  cross_layer_interval: 10
  cross_attention_intermediate_size: 576
  alpha_initializer: ones
data:
  seq_len: 96
  train:
    - path: data/fashion/train
train:
  output_dir: runs/fashion-cross-attention
  steps: 300
  global_batch_size: 2
  micro_batch_size: 2
  lr: 5.0e-4
  warmup_steps: 10
  min_lr_ratio: 0.02
