# Reinforcement learning of a tiny random LLaDA, by ESPO with LoRA. Paths are relative to this file.
version: 1
recipe: llada
output_dir: run
seed: 42

deepspeed: zero3
deepspeed_overrides:
  zero_optimization:
    stage3_param_persistence_threshold: 0  # Otherwise ZeRO-3 never shards weights this small.

model:
  path: model

lora:
  rank: 8
  alpha: 16
  targets: [all-linear, lm_head]

data:
  train: data/train.jsonl
  eval: data/eval.jsonl

rl:
  rewards:
    monet_ds.presets.rewards:letter_share: 1  # A random model earns no shipped reward.
    accuracy: 1
  group_size: 4
  passes: 2

generate:
  length: 8
  batch_size: 32

train:
  max_steps: 20
  global_batch_size: 8  # Both batch sizes count prompts.
  micro_batch_size: 2
  precision: fp32

optimizer:
  lr: 3.0e-3

schedule:
  decay: constant
