# Names four garments in a wide strip, which the encoder sees at its own shape. `make data/strips` builds the data.
# To compare at the same 16 tokens, set model.image_fit to stretch or crop.
model:
  language_model_params: {model_type: llama, hidden_size: 96, intermediate_size: 192, num_hidden_layers: 2,
                          num_attention_heads: 4, vocab_size: 258}
  freeze_text_layers: false
  freeze_lm_head: false
  vision_model_name: facebook/dinov2-small
  image_size: 112
  image_fit: native
  fusion: inline
  pixel_shuffle_factor: 2
  added_tokens: [t-shirt, trousers, pullover, dress, coat, sandal, shirt, sneaker, bag, boot]
data:
  seq_len: 256
  train:
    - path: data/strips/train
train:
  output_dir: runs/strips-native
  epochs: 6
  global_batch_size: 2
  micro_batch_size: 2
  lr: 2.0e-3
  feature_cache: runs/features
