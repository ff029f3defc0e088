# A small FlexMDM learns, from nothing, answers whose length varies. Paths are relative to this file.
version: 1
recipe: flexmdm
output_dir: run
deepspeed: zero3

model:
  path: model

data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  max_length: 24

flexmdm:
  chat_template: false
  pads: one
  layers_per_modulation: 1

train:
  max_steps: 3000
  global_batch_size: 64
  micro_batch_size: 64
  eval_every: 500

optimizer:
  lr: 1.0e-3

schedule:
  decay: cosine
  warmup_steps: 100

generate:
  steps: 256
  batch_size: 250
