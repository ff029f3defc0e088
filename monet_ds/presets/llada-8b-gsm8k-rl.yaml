# ESPO (arXiv:2512.03759) with LoRA, for LLaDA-8B-Instruct on GSM8K. This preset has never been run.
# Put GSM8K's train.jsonl beside this file. `rl.method=grpo` takes diffu-GRPO's settings instead.
version: 1
recipe: llada
output_dir: run
deepspeed: zero3

model:
  path: GSAI-ML/LLaDA-8B-Instruct

lora:
  rank: 128
  alpha: 64

data:
  train: train.jsonl
  holdout: 256
  max_length: 200  # This limits the prompt.

rl:
  method: espo
  rewards: {accuracy: 2, format: 0.5}
  format: '<reasoning>.*</reasoning>\s*<answer>.*</answer>'

generate:
  system: Work the problem out between <reasoning> and </reasoning>. Then give only the number, between <answer> and </answer>.
  length: 256
  block_length: 32
  steps: 128  # To sample faster, set generate.threshold=0.9 and generate.cache=dual.
  batch_size: 48

train:
  max_steps: 3000
  global_batch_size: 16  # Each prompt has six replies.
  micro_batch_size: 1
  activation_checkpointing: true
  eval_every: 200

optimizer:
  lr: 3.0e-6
  betas: [0.9, 0.99]
  weight_decay: 0.01
  max_grad_norm: 0.2

schedule:
  decay: constant
