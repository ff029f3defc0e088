# Monet's reinforcement learning stage (arXiv:2511.21395) on Thyme-RL. This preset has never been run.
# Put Thyme-RL's Parquet files in Thyme-RL/ beside this file. As a pipeline's stage, it takes `start: stage3`.
version: 1
recipe: latent
output_dir: run
deepspeed: zero3

model:
  path: NOVAglow646/Monet-SFT-7B/stage3

data:
  train: Thyme-RL/**/*.parquet
  max_length: 4096  # This limits the prompt.

latent:
  size: 10
  train_vision: true
  image_budget: {row_tokens: 4000, image_tokens: 4000, min_tokens: 335}  # 262,144 to 3,136,000 pixels

rl:
  latents: vlpo  # This is the paper's. Its gradient at the sampling weights is 0, so also try `through`.
  rewards: {accuracy: 0.9, format: 0.1, length: 0.001}
  prompt_suffix: "\nReason step by step, and put your final answer in \\boxed{}."
  max_accuracy: 0.6
  group_size: 8
  temperature: 0.5
  batches: 4  # A rollout has 256 prompts, and gives four steps.
  kl_weight: 0.01

generate:
  max_tokens: 4096
  top_p: 0.99
  batch_size: 32

train:
  epochs: 1
  global_batch_size: 64  # A step trains on those that pass the filter. The paper's steps have 16 such groups.
  micro_batch_size: 1
  activation_checkpointing: true

optimizer:
  lr: 1.0e-6
  weight_decay: 0.01

schedule:
  decay: constant
