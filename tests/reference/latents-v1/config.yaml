recipe: media
output_dir: .
media:
  latents: latents
  aspect_buckets: true
  audio: {}
  image: {size: 48}
  video: {size: 48, fps: 8, frames: 9}
  speaker: {probability: 1}
data:
  train:
    scenes: {path: scenes.jsonl, modality: text_to_av}
    pictures: {path: pictures.jsonl, modality: text_to_image}
