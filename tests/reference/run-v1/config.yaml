version: 1
recipe: twins:TwinsRecipe
mode: train
output_dir: /tmp/project/run
seed: 42
deterministic: false
debug: false
debug_rows: 20
deepspeed: zero3
deepspeed_overrides:
  zero_optimization:
    stage3_param_persistence_threshold: 0
kernels: auto
model: null
pretrained: null
lora: null
data:
  train:
  - /tmp/project/train.jsonl
  file_list: null
  weight_list: null
  modality_weights: {}
  mixing: weighted
  cycle: true
  shuffle: false
  skip_ratio: 0.0
  max_samples: null
  holdout: null
  buckets:
    by_length: null
    length_range: null
    by_key: null
  max_broken_rows: 0
  max_failed_rows: 100
  workers: 2
  prefetch: 4
  index_dir: null
  index_workers: null
  eval:
    far:
      path:
      - /tmp/project/far.jsonl
      weight: null
      modality: default
      split: null
      subset: null
    near:
      path:
      - /tmp/project/near.jsonl
      weight: null
      modality: default
      split: null
      subset: null
  test: []
  pretrain: []
  warmup: []
  max_length: 4096
train:
  max_steps: null
  epochs: 2
  warmup_epochs: null
  global_batch_size: 12
  micro_batch_size: 2
  precision: auto
  activation_checkpointing: false
  eval_every: 2
  eval_every_epochs: null
  max_skipped_steps: 3
optimizer:
  lr: 0.05
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  max_grad_norm: 1.0
  groups:
    head:
      lr: 0.02
      weight_decay: 0.5
schedule:
  decay: linear
  warmup_steps: 0
  min_ratio: 0.0
ema:
  start: 0.5
  end: 1.0
  evaluate: false
eval:
  metric: loss
  better: null
  min_delta: 0.0
  patience: null
  save_rows: false
checkpoint:
  every: 2
  every_epochs: null
  every_minutes: 30.0
  keep: 1
  allow_changes: false
tracking:
  wandb: null
  tensorboard: false
  peak_tflops: null
  profile_steps: []
twins:
  width: 7
  dropout: 0.0
  noise: 0.3
