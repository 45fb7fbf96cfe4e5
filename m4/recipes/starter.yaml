# SmolLM2-135M learns to read DINOv2-small. Both stay frozen, so this takes minutes on a laptop.
# Every key is in docs/config.md, and can be overridden as in: vloom train run.yaml train.lr=3e-4
model:
  language_model_name: HuggingFaceTB/SmolLM2-135M # any causal language model: a hub id or a folder
  vision_model_name: facebook/dinov2-small # any encoder of transformers, timm or open_clip
  image_size: 112 # remove this for the encoder's own size, which sees more and takes longer
  fusion: inline # or cross_attention
  resampler_n_latents: 4 # tokens for each image
  resampler_depth: 1
data:
  seq_len: 256 # tokens in a row, which holds as many documents as fit
  train:
    - path: builtin:shapes
  # validation: [path/to/held_out]
train:
  output_dir: runs/starter # the same command resumes; the model ends up in final/
  steps: 150 # or, for example, epochs: 3
  global_batch_size: 1 # rows in a step
  lr: 7.0e-4
  warmup_steps: 15
  min_lr_ratio: 0.02
