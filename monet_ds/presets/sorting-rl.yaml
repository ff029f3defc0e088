# ESPO and diffu-GRPO after a short SFT, for a tiny random LLaDA that sorts letters.
# Paths are relative to this file.
version: 1
recipe: llada
output_dir: runs
deepspeed: zero3

model:
  path: model

data:
  train: data/train.jsonl

llada:
  chat_template: false
  pad_to_length: 13  # This fits the prompt's six letters, the answer's, and an EOS.

train:
  max_steps: 300
  global_batch_size: 32
  micro_batch_tokens: 16384

optimizer:
  lr: 1.0e-3
  betas: [0.9, 0.99]

schedule:
  decay: linear
  warmup_steps: 10

generate:
  length: 7
  batch_size: 256

stages:
  sft:
    answers: data/eval.jsonl
    train: {max_steps: 200}
    optimizer: {lr: 3.0e-3}
    schedule: {decay: constant}

  espo:
    start: sft
    answers: data/eval.jsonl
    rl: {method: espo, passes: 2, draws: 1}

  grpo:
    start: sft
    answers: data/eval.jsonl
    rl: {method: grpo, passes: 2, kl_weight: 0.001}

  more_sft:  # This control gets the right answers, and not only their rewards.
    start: sft
    answers: data/eval.jsonl
