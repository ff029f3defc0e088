# Two bottlenecks that make the latents matter, and their controls, on real handwritten digits.
# Each scored model has trained for 600 steps from the same small random Qwen3-VL. Paths are relative to this file.
version: 1
recipe: latent
output_dir: runs

deepspeed: zero3

model:
  path: model

data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  image_root: data

latent:
  size: 4
  average: row
  train_vision: true  # This vision tower is random, not pretrained.

train:
  max_steps: 600
  global_batch_size: 32
  micro_batch_tokens: 4096
  eval_every: 200

optimizer:
  lr: 1.0e-3

schedule:
  decay: cosine
  warmup_steps: 20

generate:
  max_tokens: 24
  batch_size: 100

stages:
  bottleneck:
    answers: data/eval.jsonl
    latent: {stage: 3, alignment_weight: 0, masks: {bottleneck: slots}}

  strict:
    answers: data/eval.jsonl
    latent: {stage: 3, alignment_weight: 0, masks: {bottleneck: strict}}

  pause:  # These slots hold no latents, and every token sees the image.
    answers: data/eval.jsonl
    latent: {stage: 3, alignment_weight: 0, pause_tokens: true}

  plain:
    answers: data/eval.jsonl
    latent: {stage: plain}

  warmup:  # This and the next two stages are Monet's recipe.
    latent: {stage: 1}
    train: {max_steps: 200}

  stage2:
    start: warmup
    teacher: warmup
    latent: {stage: 2, alignment: observations}
    train: {max_steps: 100}

  monet:
    start: warmup
    teacher: stage2
    answers: data/eval.jsonl
    latent: {stage: 3}
    train: {max_steps: 400}
