# Latents against their controls, on following a chain of four pointers across a picture.
# Every stage trains the same small random Qwen3-VL, and sees the image. Paths are relative to this file.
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
  size: 4  # There is one latent for each pointer.
  train_vision: true  # This vision tower is random, not pretrained.

train:
  max_steps: 600
  global_batch_size: 32
  micro_batch_tokens: 4096

optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.98]

schedule:
  decay: cosine
  warmup_steps: 20

generate:
  max_tokens: 24
  batch_size: 100

stages:
  latents:  # Slot j is aligned with the untrained model's view of the j-th colour on the way.
    cache: true
    answers: data/eval.jsonl
    latent: {stage: 3, alignment: pooled, alignment_weight: 8}

  pause:
    cache: true
    answers: data/eval.jsonl
    latent: {stage: 3, alignment: pooled, alignment_weight: 8, pause_tokens: true}

  plain:
    answers: data/eval.jsonl
    latent: {stage: plain}

  unaligned:  # These latents learn from the answer alone.
    answers: data/eval.jsonl
    latent: {stage: 3, alignment_weight: 0}

  spelled:  # These answers name each colour on the way.
    answers: data/eval.jsonl
    data: {train: data/spelled.jsonl}
    latent: {stage: plain}
