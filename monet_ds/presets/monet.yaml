# Monet's three stages on MODEL, with the paper's settings (arXiv:2511.21395). Paths are relative to this file.
# Put Monet-SFT-125K beside this file, zipped or not, and run: monet-ds pipeline config.yaml
# No full-size model has been trained with this. `monet-ds plan config.yaml stage=stage2` says what it needs.
version: 1
recipe: latent
output_dir: runs
seed: 42
deepspeed: zero3

model:
  path: MODEL

data:
  train:
    - Monet-SFT-125K/Visual_CoT/train.json
    - Monet-SFT-125K/CogCoM/train.json
    - Monet-SFT-125K/ReFocus/train.json
    - Monet-SFT-125K/Zebra_CoT_count/train.json
    - Monet-SFT-125K/Zebra_CoT_visual_search/train.json
    - Monet-SFT-125K/Zebra_CoT_geometry/train.json
  image_root: Monet-SFT-125K
  # holdout: 128  # Held-out rows, with train.eval_every, show early whether the latents are used.
  max_length: 16384  # Monet itself has no limit.

latent:
  size: 8
  average: row  # This matches the authors' micro-batch size of 1.
  require_observations: true
  cosine: features  # This follows the paper; the authors' code uses `positions`.

train:
  global_batch_size: 128
  micro_batch_tokens: 8192  # Any budget gives the same result; `monet-ds tune` finds the fastest.
  activation_checkpointing: true

optimizer:
  lr: 1.0e-5
  weight_decay: 0.01

schedule:
  decay: linear
  warmup_steps: 10

checkpoint:
  every: 250

stages:
  warmup:
    latent:
      stage: 1
      observation_weight: 2
      image_budget: {row_tokens: 2000, image_tokens: 1280}
    train: {max_steps: 3885}

  stage2:
    start: warmup
    teacher: warmup
    cache: true  # The cache takes a few hundred GB. With false, the teacher runs alongside the student.
    latent:
      stage: 2
      alignment: observations
      alignment_gradient: latents
      alignment_weight: 4  # The authors' scripts multiply two weights of 2.
      observation_weight: 4
      image_budget: {row_tokens: 1500, image_tokens: 1280}
    train: {max_steps: 1000}

  stage3:
    start: warmup
    teacher: stage2
    cache: true
    latent:
      stage: 3
      alignment: latents
      alignment_gradient: full
      alignment_weight: 2
      observation_weight: 4
      image_budget: {row_tokens: 2000, image_tokens: 2000}
    train: {max_steps: 1000}
