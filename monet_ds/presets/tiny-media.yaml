# Audio, image, video and audio-video records, with tiny random VAEs. Paths are relative to this file.
version: 1
recipe: media  # data alone. To train on it, name your own recipe as module:Class
output_dir: run  # `monet-ds data encode` writes to its latents/
seed: 42

deepspeed: zero3
deepspeed_overrides:
  zero_optimization:
    stage3_param_persistence_threshold: 0  # or weights this small are never sharded

media:
  root: data  # where each data_path starts
  aspect_buckets: true  # a step's pictures have one shape
  audio: {encoder: model/audio, max_seconds: 2}
  image: {encoder: model/image, size: 48}  # about 48 x 48 pixels, at any aspect
  video: {encoder: model/video, size: 48, fps: 8, frames: 9}  # the first 9 frames, at 8 a second
  speaker: {encoder: "monet_ds.presets.tiny_encoders:Timbre", probability: 0.9}

data:
  train:
    read_tts: {path: data/read_tts.train.jsonl, modality: text_to_audio}  # a name that ends in _tts is speech
    pictures: {path: data/pictures.train.jsonl, modality: text_to_image}
    clips: {path: data/clips.train.jsonl, modality: text_to_video}
    scenes: {path: data/scenes.train.jsonl, modality: text_to_av}
  eval:
    read_tts: {path: data/read_tts.eval.jsonl, modality: text_to_audio}
    pictures: {path: data/pictures.eval.jsonl, modality: text_to_image}
    clips: {path: data/clips.eval.jsonl, modality: text_to_video}
    scenes: {path: data/scenes.eval.jsonl, modality: text_to_av}
  test:
    read_tts: {path: data/read_tts.test.jsonl, modality: text_to_audio}
    pictures: {path: data/pictures.test.jsonl, modality: text_to_image}
    clips: {path: data/clips.test.jsonl, modality: text_to_video}
    scenes: {path: data/scenes.test.jsonl, modality: text_to_av}
  modality_weights: {text_to_audio: 1, text_to_image: 1, text_to_video: 1, text_to_av: 2}  # shares of the steps
  buckets: {by_length: 2}

train:
  max_steps: 30
  global_batch_size: 4
  micro_batch_size: 1
  precision: fp32

optimizer:
  lr: 1.0e-2
