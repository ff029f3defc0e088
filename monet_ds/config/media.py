"""The keys of audio, image and video records. docs/media.md describes them."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from monet_ds.config.data import BucketSection
from monet_ds.config.fields import LocalPath, Section, absolute_path, folder_or_hub_name
from monet_ds.config.schema import Precision, RunConfig

LATENTS_FOLDER = "latents"
CLASS_NAME = re.compile(r"[\w.]+:[\w.]+")
ROLES = ("audio", "image", "video", "speaker")

Role = Literal["audio", "image", "video", "speaker"]


def _encoder(value: Any, info: ValidationInfo) -> Any:
    """A program may also pass the encoder itself."""
    if value is None or (not isinstance(value, str) and hasattr(value, "encode")):
        return value
    return str(value) if CLASS_NAME.fullmatch(str(value)) else folder_or_hub_name(value, info)


def _latents(value: Any, info: ValidationInfo) -> str:
    return str(value if value in ("auto", "online") else absolute_path(value, info))


_Encoder = Annotated[Any, BeforeValidator(_encoder, json_schema_input_type=str | None)]


class EncoderSection(Section):
    encoder: _Encoder = None
    """A folder or Hub name of a VAE, or an [encoder of your own](media.md#encoders) as `module:Class`."""
    options: dict[str, Any] = {}
    """The arguments of such a class."""

    @model_validator(mode="after")
    def _options_have_a_class(self) -> Self:
        if self.options and not CLASS_NAME.fullmatch(str(self.encoder)):
            raise ValueError("options are the arguments of an encoder that is named as module:Class")
        return self


class AudioSection(EncoderSection):
    min_seconds: NonNegativeFloat = 0.0
    """Shorter samples of `text_to_audio` are dropped."""
    max_seconds: PositiveFloat = 15.0
    """Longer ones are dropped."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_seconds > self.max_seconds:
            raise ValueError("min_seconds is above max_seconds")
        return self


class ImageSection(EncoderSection):
    size: int = Field(default=256, ge=32, le=8192, multiple_of=16)
    """A picture gets about the area of a square with this side. A multiple of 16."""


class VideoSection(ImageSection):
    fps: float = Field(default=24.0, gt=0, le=1000)
    """The rate at which frames are taken."""
    frames: PositiveInt = 121
    """The most frames that are taken."""
    min_frames: PositiveInt = 1
    """A clip is dropped if `floor(duration * fps)` is below this."""
    max_frames: PositiveInt | None = None
    """Or above this."""
    separate_sound: bool = False
    """The sound of `text_to_av` comes from the record's `audio_info`."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.max_frames and self.min_frames > self.max_frames:
            raise ValueError("min_frames is above max_frames")
        return self


class SpeakerSection(EncoderSection):
    encoder: _Encoder = None
    """The [speaker encoder](media.md#captions-and-speakers), as `module:Class`."""
    probability: float = Field(default=0.9, ge=0, le=1)
    """The chance that a speaker's vector is real, and not zeros."""


class MediaSection(Section):
    root: LocalPath = Field(default=".", validate_default=True)
    """Where a relative `data_path` starts."""
    latents: Annotated[str, BeforeValidator(_latents)] = "auto"
    """`online`, or the folder of [stored latents](media.md#stored-latents). `auto` reads `OUTPUT_DIR/latents`
    if that exists."""
    precision: Precision = "fp32"
    """Of the encoders and the latents."""
    aspect_buckets: bool = False
    """A step's pictures have one shape."""
    speech_tokens: bool = False
    """Write `<S>` and `<E>` as [special tokens](media.md#captions-and-speakers)."""
    audio: AudioSection | None = None
    """For sound."""
    image: ImageSection | None = None
    """For images. Without an encoder, they take that of videos."""
    video: VideoSection | None = None
    """For videos."""
    speaker: SpeakerSection | None = None
    """Give each speech span a speaker's vector."""

    @model_validator(mode="after")
    def _has_encoders(self) -> Self:
        if not (self.audio or self.image or self.video):
            raise ValueError("set at least one of audio, image and video")
        if self.speaker and not self.audio:
            raise ValueError("speaker needs audio")
        return self


def check_buckets(buckets: BucketSection) -> None:
    if buckets.length_range:
        raise ValueError(
            "data.buckets.length_range does not apply to media, whose ranges follow from the bounds in "
            "media.audio and media.video. Remove it"
        )


class MediaRun(RunConfig):
    """The config of a recipe that reads audio, image and video records."""

    media: MediaSection
    """The [files and encoders](media.md) of audio, image and video records."""

    # The stream compares the encoders themselves, wherever they lie.
    free_keys: ClassVar[tuple[str, ...]] = (
        *("media.root", "media.latents"),
        *(f"media.{role}.encoder" for role in ROLES),
    )

    @property
    def latents_folder(self) -> Path:
        """Where `monet-ds data encode` writes."""
        is_named = self.media.latents not in ("auto", "online")
        return Path(self.media.latents) if is_named else self.output_dir / LATENTS_FOLDER

    @model_validator(mode="after")
    def _buckets_suit_media(self) -> Self:
        check_buckets(self.data.buckets)
        return self
