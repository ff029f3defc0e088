"""Media files, their records, and encoders that show what they were given."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from monet_ds.config.loader import load_config
from monet_ds.config.media import MediaRun
from monet_ds.data.media import MediaStream
from monet_ds.presets.media_files import write_sound, write_video
from tests.support.streams import write_jsonl

AUDIO, IMAGE, VIDEO, AV = (f"text_to_{name}" for name in ("audio", "image", "video", "av"))
LISTS = {AUDIO: "audio_splits_info", IMAGE: "image_info", VIDEO: "video_info", AV: "video_info"}


class Plain:
    calls = 0

    def load(self, device, dtype):
        pass


class Waves(Plain):
    """Its latents are the waveform itself."""

    def __init__(self, sample_rate=16_000, samples_per_step=640, channels=2):
        self.sample_rate, self.samples_per_step, self.channels = sample_rate, samples_per_step, channels
        self.latent_channels = channels * samples_per_step

    def encode(self, waveform):
        self.calls += 1
        return waveform.T.reshape(-1, self.latent_channels)


class Blocks(Plain):
    """The mean colour of each block, in the last of the frames that a latent frame stands for."""

    latent_channels = 3

    def __init__(self, spatial_stride=16, temporal_stride=4):
        self.spatial_stride, self.temporal_stride = spatial_stride, temporal_stride

    def encode(self, pixels):
        self.calls += 1
        return F.avg_pool2d(pixels[:, :: self.temporal_stride], self.spatial_stride).movedim(0, -1)


class Pitch(Plain):
    """A voice's pitch and its length, in seconds."""

    sample_rate, latent_channels = 8000, 2

    def encode(self, waveform):
        return torch.tensor([[pitch(waveform, 8000), len(waveform) / 8000]])


def pitch(waveform, rate):
    return float(np.abs(np.fft.rfft(waveform)).argmax() * rate / len(waveform))


def waveform_of(latents):
    return latents.reshape(-1, 2).T.numpy()


def levels_of(latents):
    return (latents.numpy() + 1) * 127.5


def tone(seconds, rate, *pitches):
    times = np.arange(round(seconds * rate)) / rate
    return np.stack([0.5 * np.sin(2 * np.pi * each * times) for each in pitches])


def greys(times, size=(32, 32), step=8):
    """Frame n has the level `step` * n."""
    return [(time, np.full((size[1], size[0], 3), step * n % 256, np.uint8)) for n, time in enumerate(times)]


def sound_file(path, seconds, pitch=440):
    write_sound(path, tone(seconds, 16_000, pitch), 16_000)
    return {"data_path": path.name, "duration": seconds}


def image_file(path, size, level=100):
    Image.new("RGB", size, (level,) * 3).save(path)
    return {"data_path": path.name, "image_width": size[0], "image_height": size[1]}


def video_file(path, frames, size=(32, 32), fps=8, pitch=440, step=8):
    sound = tone(frames / fps, 16_000, pitch) if pitch else None
    write_video(path, greys(np.arange(frames) / fps, size, step), fps, sound, 16_000)
    return {"data_path": path.name, "duration": frames / fps, "image_width": size[0], "image_height": size[1]}


def record(modality, *entries, texts=None, **others):
    texts = texts or [entry["data_path"] for entry in entries]
    text_list = [{"text": text} if isinstance(text, str) else text for text in texts]
    return {"text_list": text_list, LISTS[modality]: list(entries), **others}


def settings(folder, **changes):
    usual = {
        "audio": {"encoder": Waves()},
        "image": {"size": 64},
        "video": {"encoder": Blocks(), "size": 64, "fps": 8, "frames": 17},
    }
    sections = {role: usual[role] | changes.pop(role, {}) for role in usual}
    return {"root": folder, **sections, **changes}


def stream_of(folder, modality, records, name="own", media=None, **options):
    source = {"path": write_jsonl(folder / f"{name}.jsonl", records), "modality": modality}
    options = {"batch_size": 64, "shuffle": False, "workers": 0} | options
    return MediaStream({name: source}, media=settings(folder, **media or {}), **options)


def batch_of(folder, modality, *entries, **media):
    (batch,) = stream_of(folder, modality, [record(modality, entry) for entry in entries], media=media)
    assert not batch["failures"]
    return batch


def reasons(stream):
    return {each.reason: each.count for each in stream._stream.planner.corpus.index.reasons}


def write_mix(folder):
    """Sources of all four modalities, with samples of many lengths and shapes. A caption names its file."""
    sizes, entries = [(48, 32), (32, 48), (32, 32)], {}
    entries["read_tts", AUDIO] = [sound_file(folder / f"t{n}.wav", 0.2 + 0.2 * n, 200 + n) for n in range(9)]
    entries["noise", AUDIO] = [sound_file(folder / f"n{n}.flac", 0.3 + 0.3 * n, 900 + n) for n in range(5)]
    entries["pictures", IMAGE] = [image_file(folder / f"p{n}.png", sizes[n % 3], 9 * n) for n in range(11)]
    for name, modality in (("clips", VIDEO), ("scenes", AV)):
        entries[name, modality] = [
            video_file(folder / f"{name}{n}.mp4", (5, 18, 9)[n % 3], sizes[n % 2], pitch=300 + n, step=n + 2)
            for n in range(7)
        ]
    sources = {}
    for (name, modality), own in entries.items():
        records = [record(modality, *own[:3]), *(record(modality, entry) for entry in own[3:])]
        sources[name] = {"path": str(write_jsonl(folder / f"{name}.jsonl", records)), "modality": modality}
    return sources


def content(batch):
    """Each sample's values, by its location and the first number of its generator."""
    keys = ("captions", "audio_latents", "image_latents", "video_latents", "spk_embs", "t_h_w_list")

    def plain(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.float().numpy().tobytes()
        return list(map(plain, value)) if isinstance(value, list) else value

    samples = {
        (Path(location).name, rng.bit_generator.state["state"]["state"]): [
            plain(batch[key] and batch[key][n]) for key in keys
        ]
        for n, (location, rng) in enumerate(zip(batch["locations"], batch["rngs"], strict=True))
    }
    return (
        batch["step"],
        batch["modality"],
        batch["aspect"],
        samples,
        {Path(each).name for each in batch["failures"]},
    )


def contents(batches):
    return list(map(content, batches))


def joined(*ranks):
    """The contents of the global batches."""
    steps = []
    for shares in zip(*map(contents, ranks), strict=True):
        (heading,) = {share[:3] for share in shares}
        samples = {key: value for share in shares for key, value in share[3].items()}
        assert len(samples) == sum(len(share[3]) for share in shares)
        steps.append((*heading, samples, set().union(*(share[4] for share in shares))))
    return steps


def stream_like(config, *overrides, rows="train", **options):
    """A standalone stream with a run config's data."""
    run = load_config(config, overrides, lambda _: MediaRun)
    data = run.data.model_dump(include={"buckets", "modality_weights", "max_broken_rows"})
    usual = {"batch_size": run.train.global_batch_size, "steps": run.train.max_steps, "workers": 0}
    sources = run.data.model_dump()[rows]
    return MediaStream(sources, media=run.media.model_dump(), **data | usual | options)
