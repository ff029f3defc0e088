"""Opening a sound or video file with PyAV. Whatever is wrong with it becomes a BrokenRow that names it."""

import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from monet_ds.data.rows import BrokenRow

# A playlist that passes for a clip must not reach the network. WAV is otherwise read 4 kB at a time.
_OPTIONS = {"protocol_whitelist": "file", "max_size": str(2**16)}
# Their headers have no length, so FFmpeg guesses one from the bit rate.
_GUESSED_LENGTHS = ("aac", "mp3")
_MATROSKA_LENGTH = re.compile(r"(\d+):(\d+):(\d+(?:\.\d+)?)")
# A WAV that was written to a pipe has a placeholder for its size, and some writers count the header twice.
_PLACEHOLDER_BYTES, _HEADER_BYTES = 0x7FFF0000, 64


class Damaged(Exception):
    """The end of a sentence about the file."""


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Damaged("is not a regular file")
        with av.open(f"file:{path}", container_options=_OPTIONS, metadata_errors="ignore") as container:
            if container.format.name == "wav" and _is_cut_wav(path):
                raise Damaged("is cut short: it has fewer bytes than its header says")
            yield container
    except (FileNotFoundError, NotADirectoryError) as error:
        problem = "does not exist. Check the path and media.root"
        raise BrokenRow(f"{path} {problem}", reason="a missing file", about=path) from error
    except Damaged as problem:
        raise BrokenRow(f"{path} {problem}", reason="a damaged file", about=path) from problem
    except (av.FFmpegError, OSError, ValueError, LookupError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BrokenRow(f"{path} cannot be read: {cause}", reason="an unreadable file", about=path) from error


def start_of(stream: Any) -> Fraction:
    return (stream.start_time or 0) * stream.time_base


def stated_length(container: Any, stream: Any) -> Fraction | None:
    """In seconds."""
    if stream.duration and container.format.name not in _GUESSED_LENGTHS:
        return stream.duration * stream.time_base
    if end := _MATROSKA_LENGTH.fullmatch(stream.metadata.get("DURATION", "")):
        return max(Fraction(0), 3600 * int(end[1]) + 60 * int(end[2]) + Fraction(end[3]) - start_of(stream))
    return None


def whole_length(container: Any) -> float:
    """Of its longest track, which is what most tools report."""
    return 0.0 if container.format.name in _GUESSED_LENGTHS else (container.duration or 0) / av.time_base


def counted_length(container: Any, stream: Any, enough: float) -> Fraction:
    """From the packets, up to `enough` seconds. That uses them up."""
    seconds = Fraction(0)
    for packet in container.demux(stream):
        if packet.pts is not None:
            seconds = max(
                seconds, (packet.pts + (packet.duration or 0)) * stream.time_base - start_of(stream)
            )
            if seconds > enough:
                break
    return seconds


def frames_of(container: Any, stream: Any) -> Iterator[Any]:
    """By default a decoder would paper over damage."""
    if stream.codec_context is None:
        raise Damaged("has a codec that this FFmpeg cannot decode")
    stream.codec_context.thread_count = 1  # the stream's workers are the parallelism
    if stream.type == "audio":  # a video's would also refuse the harmless loose ends of a cut
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    for packet in container.demux(stream):
        if packet.is_corrupt and container.format.name != "wav":  # as the last of one from a pipe is
            raise Damaged("is cut short or damaged")
        for frame in packet.decode():
            if frame.is_corrupt:
                raise Damaged(f"is damaged at {frame.time or 0:.2f} s")
            yield frame


def _is_cut_wav(path: Path) -> bool:
    """FFmpeg would take what is left for the whole."""
    with path.open("rb") as file:
        form, stated = file.read(4), int.from_bytes(file.read(4), "little")
    return form == b"RIFF" and path.stat().st_size + _HEADER_BYTES < stated < _PLACEHOLDER_BYTES
