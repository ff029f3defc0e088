# The three treatments of latents in reinforcement learning, after SFT on ten real handwritten digits.
# Paths are relative to this file.
version: 1
recipe: latent
output_dir: runs
deepspeed: zero3

model:
  path: model

data:
  train: data/train.jsonl
  image_root: data

latent:
  stage: 3
  size: 4
  alignment_weight: 0
  masks: {bottleneck: slots}
  train_vision: true  # This vision tower is random, not pretrained.

train:
  max_steps: 150
  global_batch_size: 16
  micro_batch_tokens: 8192

optimizer:
  lr: 2.0e-4

schedule:
  decay: linear
  warmup_steps: 10

generate:
  max_tokens: 14
  batch_size: 128

stages:
  sft:
    answers: data/eval.jsonl
    data: {train: data/few.jsonl}
    train: {max_steps: 100, global_batch_size: 32}
    optimizer: {lr: 1.0e-3}
    schedule: {decay: constant}

  through:
    start: sft
    answers: data/eval.jsonl
    rl: {latents: through, temperature: 1}

  sampled:
    start: sft
    answers: data/eval.jsonl
    rl: {latents: sampled, temperature: 1}

  vlpo:
    start: sft
    answers: data/eval.jsonl
    rl: {latents: vlpo, temperature: 1}

  more_sft:  # This control gets the right answers, and not only their rewards.
    start: sft
    answers: data/eval.jsonl
