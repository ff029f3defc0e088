# Reinforcement learning of a tiny random Qwen3-VL with latents. Paths are relative to this file.
version: 1
recipe: latent
output_dir: run
seed: 42

deepspeed: zero3
deepspeed_overrides:
  zero_optimization:
    stage3_param_persistence_threshold: 0  # Otherwise ZeRO-3 never shards weights this small.

model:
  path: model

data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  image_root: data

latent:
  size: 4

rl:
  rewards:
    monet_ds.presets.rewards:letter_share: 1  # A random model earns no shipped reward.
    format: 0.1
  group_size: 4
  temperature: 1.0
  passes: 2

generate:
  max_tokens: 8
  force_latents: true  # A random model would seldom open a block.
  batch_size: 32

train:
  max_steps: 12
  global_batch_size: 8  # Both batch sizes count prompts.
  micro_batch_size: 2
  precision: fp32

optimizer:
  lr: 1.0e-3

schedule:
  decay: constant
