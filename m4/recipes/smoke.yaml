# Tiny random models on generated images: offline, in seconds.
model:
  language_model_params:
    model_type: llama
    vocab_size: 258
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    initializer_range: 0.1
  tokenizer_name: builtin:bytes
  vision_model_params:
    model_type: siglip_vision_model
    hidden_size: 32
    intermediate_size: 64
    num_hidden_layers: 1
    num_attention_heads: 2
    image_size: 32
    patch_size: 8
  fusion: cross_attention
  cross_layer_interval: 1
  alpha_initializer: ones
  resampler_n_latents: 4
  resampler_depth: 1
data:
  seq_len: 128
  train:
    - path: builtin:shapes
  validation:
    - path: builtin:shapes/test
  validation_documents: 32
train:
  output_dir: runs/smoke
  steps: 40
  global_batch_size: 2
  micro_batch_size: 2
  lr: 3.0e-3
  save_every: 20
