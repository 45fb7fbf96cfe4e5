# Real backbones, both frozen, on generated images of coloured shapes: minutes on a laptop.
model:
  language_model_name: HuggingFaceTB/SmolLM2-135M
  vision_model_name: facebook/dinov2-small
  image_size: 84
  fusion: cross_attention
  cross_layer_interval: 10
  alpha_initializer: ones
  resampler_n_latents: 4
  resampler_depth: 1
data:
  pack_len: 72
  train:
    - path: builtin:shapes
  validation:
    - path: builtin:shapes/test
  validation_documents: 16
train:
  output_dir: runs/quickstart
  steps: 100
  global_batch_size: 2
  micro_batch_size: 2
  lr: 5.0e-4
  warmup_steps: 10
