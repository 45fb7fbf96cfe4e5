# Says which way a garment moves in a clip of four frames. `make data/moves` builds the data.
model:
  language_model_params: {model_type: llama, hidden_size: 96, intermediate_size: 192, num_hidden_layers: 2,
                          num_attention_heads: 4, vocab_size: 258}
  freeze_text_layers: false
  freeze_lm_head: false
  vision_model_name: facebook/dinov2-small
  image_size: 84
  video_fps: 2
  cross_layer_interval: 1
  alpha_initializer: ones
  resampler_n_latents: 2
  resampler_depth: 1
  added_tokens: [left, right]
data:
  seq_len: 48
  train:
    - path: data/moves/train
train:
  output_dir: runs/moves-video
  epochs: 8
  global_batch_size: 2
  micro_batch_size: 2
  lr: 5.0e-4
  feature_cache: runs/features
