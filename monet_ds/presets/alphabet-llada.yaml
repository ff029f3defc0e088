# The model, rows and training of alphabet-flexmdm, with a fixed length. Paths are relative to this file.
version: 1
recipe: llada
output_dir: run
deepspeed: zero3

model:
  path: model

data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  max_length: 24

llada:
  chat_template: false
  pad_to_length: 20  # the prompt's 3 tokens, the longest answer's 16, and an EOS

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
  length: 17
  temperature: 1  # greedy decoding would give each prompt one length
  remasking: random
  batch_size: 250
